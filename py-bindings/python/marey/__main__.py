from marey._cli import main

main()
