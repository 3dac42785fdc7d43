"""The `transformers` backend: any causal language model, in padded batches."""

from rowmill.engine.protocol import Stepper
from rowmill.engine.settings import EngineSettings
from rowmill.errors import RefusedError
from rowmill.extras import require
from rowmill.models.config import read_config
from rowmill.models.hub import locate, plain_name
from rowmill.models.kinds import is_encoder


def load(settings: EngineSettings) -> Stepper:
    if is_encoder(read_config(locate(settings.model, weights=False))):
        raise RefusedError(
            f"{plain_name(settings.model)} is an encoder, and the transformers backend runs none. "
            "Use the cpu or the torch backend."
        )
    for module in ("torch", "transformers"):
        require(module, extra="torch", purpose="The transformers backend")
    from rowmill.executors.transformers.loading import load_model
    from rowmill.executors.transformers.stepper import TransformersStepper
    from rowmill.text.tokenizer import Tokenizer

    tokenizer = Tokenizer(locate(settings.model, weights=False))
    return TransformersStepper(load_model(settings), tokenizer, settings)
