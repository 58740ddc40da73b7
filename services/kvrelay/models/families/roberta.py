"""RoBERTa and XLM-RoBERTa: BERT, with positions that count from after the padding token's id."""

from dataclasses import replace

from kvrelay.core.config import TextConfig
from kvrelay.core.encoder_config import Pooling
from kvrelay.models.families import bert
from kvrelay.models.family import Family
from kvrelay.models.pooling import Classifier, dense
from kvrelay.models.transformers_config import Fields


def read_text(source: Fields) -> TextConfig:
    config = bert.read_text(source)
    return replace(config, context=config.context - source["pad_token_id"] - 1)


class RobertaWeights(bert.BertWeights):
    def classifier(self, fields: Fields) -> Classifier:
        inner = dense(self.square("classifier.dense"), "tanh")
        return Classifier(Pooling.CLS, [inner, self.score("classifier.out_proj")])


FAMILY = Family("roberta", ("roberta", "xlm-roberta", "camembert"), read_text, RobertaWeights)
