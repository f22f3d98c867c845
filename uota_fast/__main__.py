"""`python -m uota_fast` is `uota`."""

from uota_fast.cli import main

if __name__ == "__main__":
    main()
