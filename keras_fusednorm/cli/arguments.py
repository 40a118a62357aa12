"""The commands and their options."""

import argparse
from pathlib import Path

import keras_fusednorm
from keras_fusednorm.cli.bench.cases import BACKENDS
from keras_fusednorm.weights.doubts import KINDS


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(prog="keras-fusednorm", description=keras_fusednorm.__doc__)
    top.add_argument("--version", action="version", version=keras_fusednorm.__version__)
    commands = top.add_subparsers(dest="command", required=True)
    for name, add in {
        "demo": _demo,
        "bench": _bench,
        "explain": _explain,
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
    """Time a model of yours, stock and accelerated. In a checkout, time this package's suites."""
    command.add_argument(
        "model", nargs="?", type=Path, help="a .keras file to time, in place of a suite"
    )
    command.add_argument(
        "--shape", type=_shape, nargs="+", metavar="32x96x96x3",
        help="each of that model's inputs, with the batch (default: its own, in batches of 32)",
    )  # fmt: skip
    command.add_argument(
        "--suite", nargs="+", metavar="NAME",
        help="any of those in benchmarks/suites, or all (default: batch_norm)",
    )  # fmt: skip
    command.add_argument(
        "--backend", nargs="+", choices=[*BACKENDS, "all"], metavar="NAME",
        help=f"any of {', '.join(BACKENDS)}, or all that are installed (default: Keras's own)",
    )  # fmt: skip
    command.add_argument(
        "--peers", nargs="+", metavar="PEER", help="only some of a suite's peers, such as stock"
    )
    command.add_argument(
        "--rounds", type=_positive, default=5, help="turns for each contender (default: 5)"
    )
    command.add_argument(
        "--json", nargs="?", const="-", metavar="FILE",
        help="also write JSON, to FILE or to standard output",
    )  # fmt: skip
    _add_model_options(command)


def _explain(command: argparse.ArgumentParser) -> None:
    """Show which of a model's layers `accelerate` fuses, and why it leaves the others."""
    command.add_argument("model", metavar="MODEL", help="a .keras file, or a whole .h5 model")
    _add_model_options(command)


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
    command.add_argument(
        "--names", type=_renaming, nargs="+", action="extend", default=[], metavar="OLD=NEW",
        help="a name in SRC and its layer in --model, or several with commas between. Without "
        "--model: a PyTorch name for DST, and its layer",
    )  # fmt: skip
    command.add_argument(
        "--no-strict", dest="strict", action="store_false", help="load all that fits --model"
    )
    command.add_argument(
        "--no-optimizer", dest="optimizer", action="store_false", help="leave out the optimizer"
    )
    command.add_argument(
        "--flatten", choices=["channels_first", "channels_last"],
        help="where PyTorch has an image's channels when it flattens it",
    )  # fmt: skip
    command.add_argument(
        "--skip", nargs="+", action="extend", default=[], metavar="LAYER",
        help="layers to leave out of NAME.safetensors",
    )  # fmt: skip
    command.add_argument("--force", action="store_true", help="overwrite DST")
    _add_model_options(command)


def _add_model_options(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--import", dest="imports", action="append", default=[], metavar="MODULE",
        help="a module, or a .py file, with the model's custom layers. It is run",
    )  # fmt: skip
    command.add_argument(
        "--accept", nargs="+", action="extend", default=[], choices=KINDS, metavar="KIND",
        help=f"the kinds of doubt that you have checked: {', '.join(KINDS)}",
    )  # fmt: skip


def _renaming(text: str) -> tuple[str, list[str]]:
    old, sign, new = text.partition("=")
    if not sign or not new:
        raise argparse.ArgumentTypeError(f"must be OLD=NEW, not {text!r}")
    return old, new.split(",")


def _positive(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive integer, not {text!r}")
    return int(text)


def _shape(text: str) -> tuple[int, ...]:
    return tuple(map(_positive, text.split("x")))
