"""From the flags to pages."""

from functools import partial

from tunebook import InputError
from tunebook.data import Reader, Selection, open_inputs
from tunebook.documents import Documents, ReadingOptions

from ..config import Config
from .pages import IMAGE_COLUMNS, TEXT_COLUMNS, Page, parse_page


def page_reader(config: Config, *, needs_text: bool = True, training: bool = False) -> Reader[Page]:
    """For `training` the objective says whether rows are preference pairs. Otherwise they may be."""
    documents, are_pairs = _documents(config, needs_text), config.trains_on_pairs if training else None
    return Reader(
        parse=partial(parse_page, config=config, needs_text=needs_text, is_pair=are_pairs),
        columns=(*IMAGE_COLUMNS, *TEXT_COLUMNS, "prompt"),
        open=documents.open,
        find_parts=documents.find_parts,
        shares=Page.shares,
        asks=Page.inputs,
        purpose=f"texts, pairs: {are_pairs}" if needs_text else "inputs",
    )


def open_unlabelled(config: Config) -> Selection[Page]:
    """The input of `predict`."""
    if bool(config.images) == bool(config.data_path):
        raise InputError("give the images to read with either --images or --data-path")
    rows = _documents(config, needs_text=False).rows_of(config.images) if config.images else None
    return open_inputs(config, page_reader(config, needs_text=False), rows)


def _documents(config: Config, needs_text: bool) -> Documents:
    as_lines, is_inbox = config.layout_as == "lines", bool(config.images) and not needs_text
    places = config.values(("encoding", "data_dir"))
    return Documents(ReadingOptions(needs_text=needs_text, as_lines=as_lines, is_inbox=is_inbox, **places))
