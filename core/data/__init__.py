"""From users' files to rows, and from rows to the samples of step n."""

from tunebook.core.data.batches import Batches, evaluation_batches
from tunebook.core.data.check import SUPERVISED_MARKS, check_records, collecting
from tunebook.core.data.documents import DocumentPage
from tunebook.core.data.feature_cache import FeatureCache
from tunebook.core.data.fields import Fields, LeftOut
from tunebook.core.data.formats import lower_keys
from tunebook.core.data.holdout import choose_validation
from tunebook.core.data.images import (
    Media,
    files_under,
    find_media,
    image_size,
    is_image,
    is_stray,
    load_image,
    media_digest,
    pages_of,
)
from tunebook.core.data.opening import open_evaluation, open_inputs, open_training
from tunebook.core.data.reader import Reader
from tunebook.core.data.row_settings import rows_used, with_training_defaults
from tunebook.core.data.rows import Row, Rows, Unlabelled, as_text, image_rows, open_rows
from tunebook.core.data.samples import Batch, MicroBatch, Sample, note_losses
from tunebook.core.data.selection import Selection
from tunebook.core.data.splits import Part, metadata_file, split_folders, split_of
from tunebook.core.data.tables import arrow_files
from tunebook.core.data.text_files import read_text

__all__ = [
    "Batches", "evaluation_batches", "SUPERVISED_MARKS", "FeatureCache", "lower_keys", "Media", "files_under",
    "find_media", "image_size", "is_image", "is_stray", "load_image", "media_digest", "Row", "Rows", "as_text",
    "image_rows", "open_rows", "MicroBatch", "Sample", "arrow_files", "read_text", "Reader", "Fields", "LeftOut",
    "Unlabelled", "Part", "metadata_file", "split_folders", "split_of", "Selection", "open_training", "open_evaluation",
    "open_inputs", "check_records", "collecting", "note_losses", "Batch", "DocumentPage", "pages_of",
    "choose_validation", "rows_used", "with_training_defaults",
]  # fmt: skip
