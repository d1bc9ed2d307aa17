"""However a run ends, what it has trained is saved and uploaded first, and the last message says so."""

from contextlib import suppress
from pathlib import Path

from tunebook.core.errors import RunError, Terminated, as_run_error, log
from tunebook.hardware import ranks
from tunebook.sources.remote import StorageError
from tunebook.training.checkpoints.saver import Saver


def finish_saving(saver: Saver, folder: Path) -> None:
    try:
        saver.wait_for_upload(again=True)
    except StorageError as error:
        raise StorageError(f"{error}. Everything is still in {folder}; the same command tries again") from None


def save_what_is_left(saver: Saver, finished_step: int | None, error: Exception, folder: Path) -> None:
    """Adds to the message of `error`. A rank that has failed alone can only wait for what is already under way."""
    together = ranks.world_size() == 1 or getattr(error, "on_every_rank", False)
    if saver.failed_with(error):
        with suppress(StorageError):
            saver.wait_for_upload(again=False)
        return
    try:
        if together and finished_step:
            saver.save(finished_step, prunes=isinstance(error, Terminated))
        saver.wait_for_disk()
        saver.wait_for_upload(again=together and bool(saver.saved_step))
    except StorageError as failure:
        raise StorageError(
            f"{as_run_error(error)}\nStep {saver.saved_step} is saved only in {folder}, since {failure}"
        ) from None
    except RunError as failure:
        if str(failure) == str(as_run_error(error)):
            raise error from None
        raise RunError(f"{as_run_error(error)}\nThen: {failure}") from None

    if not saver.saved_step:
        return
    if isinstance(error, Terminated):
        error.args = (f"{error} after saving step {saver.saved_step}; the same command resumes",)
    elif isinstance(error, RunError):
        error.args = (f"{error}\nStep {saver.saved_step} is saved, and the run resumes from it",)
    else:
        log.warning("step %d is saved, and the run resumes from it", saver.saved_step)
