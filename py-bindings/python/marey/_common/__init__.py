"""Reading what a user gives (paths, sizes, ranks and steps), and writing outputs. It knows no other folder."""
