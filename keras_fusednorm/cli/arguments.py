"""The commands and their options. Nothing here waits for a framework to load."""

import argparse
from pathlib import Path

import keras_fusednorm
from keras_fusednorm.cli.bench.suites import BACKENDS, SUITES


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(prog="keras-fusednorm", description=keras_fusednorm.__doc__)
    top.add_argument("--version", action="version", version=keras_fusednorm.__version__)
    commands = top.add_subparsers(dest="command", required=True)
    for name, add in {
        "demo": _demo,
        "bench": _bench,
        "inspect": _inspect,
        "convert": _convert,
    }.items():
        add(commands.add_parser(name, help=add.__doc__, description=add.__doc__))
    return top


def _demo(command: argparse.ArgumentParser) -> None:
    """Train a small network, stock and accelerated, and restore one into the other."""
    command.add_argument(
        "--data", metavar="DIR", type=Path,
        help="a folder of IDX files, gzipped or not (default: 2,500 images of Fashion-MNIST)",
    )  # fmt: skip
    command.add_argument("--epochs", type=_positive, help="default: 6, or 1 with --data")
    command.add_argument("--engine", default="auto", help="auto, native, xla, cudnn or reference")
    command.add_argument(
        "--network", default="residual", choices=["residual", "mobile"], help="default: residual"
    )


def _bench(command: argparse.ArgumentParser) -> None:
    """Time this package beside the peers that are installed, or on a model of yours."""
    peers = sorted({peer for suite in SUITES.values() for peer in suite.peers})
    command.add_argument(
        "model", nargs="?", type=Path, help="a .keras file to time, in place of a suite"
    )
    command.add_argument(
        "--shape", type=_shape, nargs="+", metavar="32x96x96x3",
        help="each of that model's inputs, with the batch (default: its own, in batches of 32)",
    )  # fmt: skip
    command.add_argument(
        "--suite", nargs="+", choices=[*SUITES, "all"], metavar="NAME",
        help=f"any of {', '.join(SUITES)}, or all (default: batch_norm)",
    )  # fmt: skip
    command.add_argument(
        "--backend", nargs="+", choices=[*BACKENDS, "all"], metavar="NAME",
        help=f"any of {', '.join(BACKENDS)}, or all that are installed (default: Keras's own)",
    )  # fmt: skip
    command.add_argument(
        "--peers", nargs="+", choices=peers, metavar="PEER", help=f"only some of {', '.join(peers)}"
    )
    command.add_argument(
        "--rounds", type=_positive, default=5, help="turns for each contender (default: 5)"
    )
    command.add_argument(
        "--json", nargs="?", const="-", metavar="FILE",
        help="also write JSON, to FILE or to standard output",
    )  # fmt: skip


def _inspect(command: argparse.ArgumentParser) -> None:
    """Show a checkpoint's format, and each layer in it with its sizes."""
    command.add_argument("path", help="a checkpoint prefix, file or folder")


def _convert(command: argparse.ArgumentParser) -> None:
    """Write an old model or checkpoint in a form that stock Keras 3, or PyTorch, opens."""
    command.add_argument(
        "source", metavar="SRC", help="a model or checkpoint of any supported format"
    )
    command.add_argument(
        "destination", metavar="DST", type=Path,
        help="NAME.keras, NAME.weights.h5, NAME.safetensors, or the prefix of a "
        "tf.train.Checkpoint(model=...)",
    )  # fmt: skip
    command.add_argument(
        "--model", metavar="FILE.keras", help="the model, where SRC does not determine it"
    )
    command.add_argument("--scope", help="the part of SRC to convert")
    command.add_argument("--forget-bias", type=float, help="of a TF1 LSTM cell, if not its default")
    command.add_argument(
        "--activation",
        choices=["tanh", "relu"],
        help="of a simple RNN, which a checkpoint does not record",
    )
    command.add_argument("--force", action="store_true", help="overwrite DST")


def _positive(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive integer, not {text!r}")
    return int(text)


def _shape(text: str) -> tuple[int, ...]:
    return tuple(map(_positive, text.split("x")))
