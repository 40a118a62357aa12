"""What a load tells of itself."""

import dataclasses


@dataclasses.dataclass(frozen=True, repr=False)
class LoadReport:
    """What `load_weights` did. Print it for a summary.

    Attributes:
        format: The file's format, such as "tf1-name", "keras2-h5" or "pytorch".
        loaded: For each weight that was set, the keys in the file that it came from.
        converted: For each layer whose values were rearranged, how.
        left_over: The keys in the file that were not used.
        missing: The model's weights that were not set. Empty unless `strict=False`.
        optimizer: What became of the optimizer's state; empty if the file has none.
        guesses: The guesses that `accept` let pass.
        warnings: The other doubts that it let pass, and differences that change no output.
        notes: What else is worth knowing, such as a change of the learning rate.
        error: If a port from PyTorch was proved, the largest difference between the two on the
            example, as a share of the module's largest output.
        unchecked: What could not be checked of such a port, and how to check it.
    """

    format: str
    loaded: dict[str, tuple[str, ...]]
    converted: dict[str, str]
    left_over: list[str]
    missing: list[str]
    optimizer: str
    guesses: list[str] = dataclasses.field(default_factory=list)
    warnings: list[str] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    error: float | None = None
    unchecked: str = ""

    @property
    def proved(self) -> bool:
        """Whether the model and a PyTorch module both ran, and agreed."""
        return self.error is not None

    def __repr__(self) -> str:
        lines = [f"Loaded {len(self.loaded)} weights from a {self.format} file."]
        sections = {
            "Loaded": [f"{label} <- {', '.join(keys)}" for label, keys in self.loaded.items()],
            "Converted": [f"{label}: {how}" for label, how in self.converted.items()],
            "Not set in the model": self.missing,
            "Left over in the file": self.left_over,
            "A guess": self.guesses,
            "Warnings": self.warnings,
            "Notes": self.notes,
        }
        for title, items in sections.items():
            if items:
                lines += [f"{title}:", *(f"  {item}" for item in items)]
        if self.optimizer:
            lines.append(f"Optimizer state: {self.optimizer}.")
        if self.proved:
            extent = "up to the layers that were not set" if self.missing else "on the example"
            lines.append(f"The port is proved {extent}, to an error of {self.error:.1e}.")
        return "\n".join([*lines, *filter(None, [self.unchecked])])
