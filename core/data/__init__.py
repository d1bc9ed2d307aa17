"""From users' files to rows, and from rows to the samples of step n."""

from tunebook.core.data.batches import Batches, evaluation_batches
from tunebook.core.data.check import SUPERVISED_MARKS, check_data
from tunebook.core.data.feature_cache import FeatureCache
from tunebook.core.data.formats import lower_keys
from tunebook.core.data.images import (
    Media,
    files_under,
    find_media,
    image_size,
    is_image,
    is_stray,
    load_image,
    media_digest,
)
from tunebook.core.data.records import Records
from tunebook.core.data.rows import Row, Rows, as_text, image_rows, open_rows, text_field
from tunebook.core.data.samples import MicroBatch, Sample
from tunebook.core.data.tables import arrow_files
from tunebook.core.data.text_files import read_text

__all__ = [
    "Batches", "evaluation_batches", "SUPERVISED_MARKS", "check_data", "FeatureCache", "lower_keys", "Media",
    "files_under", "find_media", "image_size", "is_image", "is_stray", "load_image", "media_digest", "Records", "Row",
    "Rows", "as_text", "image_rows", "open_rows", "text_field", "MicroBatch", "Sample", "arrow_files", "read_text",
]  # fmt: skip
