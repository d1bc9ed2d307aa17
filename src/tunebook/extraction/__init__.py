"""Fields out of documents: their schema, their scores and confidences, the spreadsheet, and the review page."""

from typing import TYPE_CHECKING

from tunebook.core.lazy import on_first_use

if TYPE_CHECKING:
    from tunebook.extraction.confidence import describe_fields
    from tunebook.extraction.pool import Pool
    from tunebook.extraction.predict import predict_fields
    from tunebook.extraction.review import review_pool
    from tunebook.extraction.schema import as_learned, with_schema
    from tunebook.extraction.values import in_any_spelling, object_in

__all__ = [
    "describe_fields",
    "Pool",
    "predict_fields",
    "review_pool",
    "as_learned",
    "with_schema",
    "object_in",
    "in_any_spelling",
]
__getattr__ = on_first_use(__name__)
