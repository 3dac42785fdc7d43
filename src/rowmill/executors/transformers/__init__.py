"""The `transformers` backend: any causal language model, in padded batches."""

from rowmill.engine.protocol import Stepper
from rowmill.engine.settings import EngineSettings
from rowmill.extras import require


def load(settings: EngineSettings) -> Stepper:
    for module in ("torch", "transformers"):
        require(module, extra="torch", purpose="The transformers backend")
    from rowmill.executors.transformers.loading import load_model
    from rowmill.executors.transformers.stepper import TransformersStepper
    from rowmill.models.hub import locate
    from rowmill.text.tokenizer import Tokenizer

    tokenizer = Tokenizer(locate(settings.model, weights=False))
    return TransformersStepper(load_model(settings), tokenizer, settings)
