"""A file as the recipe's dataset."""

from dataclasses import replace

from tunebook.data import open_inputs
from tunebook.recipes.glm4v_moe.data import Conversations
from tunebook.recipes.glm4v_moe.inputs.reader import make_reader


def conversations(path, processor, config, *, training=True, labelled=True):
    """In the stock template's own mode, unless the config has one."""
    config = replace(config, data_path=path, thinking=config.thinking is not False)
    return Conversations(
        open_inputs(config, make_reader(config, labelled=labelled, training=training)),
        processor,
        config,
        training=training,
    )
