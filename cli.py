"""`python cli.py` in a clone is the same program as `adreplay`."""

from replay.cli import main

if __name__ == "__main__":
    main()
