"""How the callbacks log their figures and print their tables."""

from collections.abc import Mapping

from lightning.pytorch import Trainer


def log_figures(trainer: Trainer, figures: Mapping[str, float | None]) -> None:
    """Hands figures to every logger, on rank zero, leaving out those that are ``None``.

    ``self.log`` would round a count to float32 and add it to the run's own metrics. This way an integer reaches
    the logger as it is, from any hook.
    """
    known = {name: value for name, value in figures.items() if value is not None}
    if not known or not trainer.is_global_zero:
        return
    for logger in trainer.loggers:
        logger.log_metrics(dict(known), step=trainer.global_step)  # a copy each: some loggers add keys
        logger.save()  # as the Trainer does, so that the figures outlive a run that is killed


def print_report(trainer: Trainer, text: str) -> None:
    """Prints on rank zero, without tearing the progress bar."""
    if not trainer.is_global_zero:
        return
    bar = trainer.progress_bar_callback
    if bar is not None and _is_drawing(bar):
        bar.print(text)
    else:
        print(text, flush=True)


def _is_drawing(bar: object) -> bool:
    # The tqdm bar's `print` drops the text unless one of its bars is open.
    try:
        return not bar.train_progress_bar.disable  # type: ignore[attr-defined]
    except (AttributeError, TypeError):
        return False
