"""Recording, inside the job."""
