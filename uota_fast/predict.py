"""`python -m uota_fast.predict` is `uota predict`."""

from uota_fast.cli.predict import predict

if __name__ == "__main__":
    predict()
