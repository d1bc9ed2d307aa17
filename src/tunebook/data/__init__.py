"""From users' files to rows, and from rows to the samples of step n. Names load on first use, since some need torch."""

from typing import TYPE_CHECKING

from tunebook.core.lazy import on_first_use

if TYPE_CHECKING:
    from tunebook.data.batches import Batches, evaluation_batches
    from tunebook.data.check import SUPERVISED_MARKS, check_records, collecting
    from tunebook.data.feature_cache import FeatureCache
    from tunebook.data.fields import Fields, LeftOut, TooLong
    from tunebook.data.finding import find_media
    from tunebook.data.formats.arrow import arrow_files
    from tunebook.data.formats.json_csv import lower_keys
    from tunebook.data.formats.pdf_tiff import DocumentPage
    from tunebook.data.formats.text import read_text
    from tunebook.data.holdout import choose_validation
    from tunebook.data.images import image_size, load_image
    from tunebook.data.in_memory import images_given, table_rows
    from tunebook.data.media import Media, files_under, is_document, is_image, is_stray, media_digest, pages_of
    from tunebook.data.opening import open_evaluation, open_inputs, open_training
    from tunebook.data.pinned_rows import PinnedRows
    from tunebook.data.reader import GroupName, Reader
    from tunebook.data.row_settings import rows_used, with_training_defaults
    from tunebook.data.rows import Row, Rows, Unlabelled, as_text, image_rows, open_rows
    from tunebook.data.samples import Batch, MicroBatch, Sample, note_losses
    from tunebook.data.selection import Selection, require_readable
    from tunebook.data.splits import Part, metadata_file, split_folders, split_of
    from tunebook.data.white_level import with_white_level

__all__ = [
    "Batches", "evaluation_batches", "SUPERVISED_MARKS", "FeatureCache", "lower_keys", "Media", "files_under",
    "find_media", "image_size", "is_image", "is_stray", "load_image", "media_digest", "Row", "Rows", "as_text",
    "image_rows", "open_rows", "MicroBatch", "Sample", "arrow_files", "read_text", "Reader", "Fields", "LeftOut",
    "Unlabelled", "Part", "metadata_file", "split_folders", "split_of", "Selection", "open_training", "open_evaluation",
    "open_inputs", "check_records", "collecting", "note_losses", "Batch", "DocumentPage", "pages_of",
    "choose_validation", "rows_used", "with_training_defaults", "PinnedRows", "GroupName", "TooLong",
    "with_white_level", "images_given", "table_rows", "is_document",
    "require_readable",
]  # fmt: skip
__getattr__ = on_first_use(__name__)
