"""`python -m tp_layers`, which is how torchrun starts the command line."""

from tp_layers.recipes.cli import main

if __name__ == "__main__":
    main()
