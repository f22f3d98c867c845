"""`python -m uota_fast.train` is `uota train`."""

from uota_fast.cli.train import train

if __name__ == "__main__":
    train()
