"""A decoder's weights by what they do, and the tensor names that most checkpoints give them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from kvrelay.core.config import TextConfig
from kvrelay.core.encoder_config import Pooling
from kvrelay.core.errors import ModelError
from kvrelay.core.layers import AttentionLayer, Experts, Heads, RecurrentLayer
from kvrelay.models.checkpoints.checkpoint import Checkpoint
from kvrelay.models.expert_weights import gated_experts
from kvrelay.models.pieces import Affine, LazyExperts, LazyMatrix
from kvrelay.models.pooling import Classifier, HeadLayer, dense


@dataclass(frozen=True)
class AttentionInput:
    """The norm before attention, the linear layers that read it, and any norms on each head.

    A layer that reads another's KV has no key and value. In cross-attention they read image rows.
    """

    norm: Affine
    query: Affine
    key: Affine | None = None
    value: Affine | None = None
    query_norm: Tensor | None = None
    key_norm: Tensor | None = None
    gate: Affine | None = None
    sinks: Tensor | None = None

    @property
    def linears(self) -> list[Affine]:
        return [each for each in (self.query, self.key, self.value) if each is not None]


@dataclass(frozen=True)
class RecurrentInput:
    """The norm before a recurrence, the linear layer that gives its row, and its tables."""

    norm: Affine
    project: Affine
    tables: dict[str, Tensor]


LayerInput = AttentionInput | RecurrentInput


@dataclass(frozen=True)
class Mlp:
    """A norm and an MLP, whose output is multiplied by `gain`."""

    norm: Affine
    gate: Affine | None
    up: Tensor
    down: Tensor
    gain: float = 1.0
    up_bias: Tensor | None = None
    down_bias: Tensor | None = None


@dataclass(frozen=True)
class RoutedMlp:
    """A norm, a router and its experts, beside any shared expert. `gain` multiplies their sum."""

    norm: Tensor
    router: Affine  # [experts, hidden]
    experts: LazyExperts
    router_norm: Tensor | None = None  # if the router's differs from `norm`
    choice_bias: Tensor | None = None  # added to the scores to choose experts, but not to weigh
    expert_gains: Tensor | float = 1.0  # on each expert's output
    post_norm: Tensor | None = None  # on the sum of the routed experts
    shared: Mlp | None = None
    shared_gate: Tensor | None = None  # [hidden]: the sigmoid of its product multiplies `shared`
    shared_post_norm: Tensor | None = None
    gain: float = 1.0


AnyMlp = Mlp | RoutedMlp


@dataclass(frozen=True)
class EmbeddingGate:
    """After the MLP, adds norm(out(activation(gate(residual)) * the per-layer embedding))."""

    gate: Tensor
    out: Tensor
    norm: Tensor


@dataclass(frozen=True)
class Extras:
    """What some layers have beside attention and an MLP."""

    result_norm: Tensor | None = None  # on a recurrence's result, which its kernel has normalised
    attention_post_norm: Tensor | None = None  # on what attention or that adds to the residual
    mlp_post_norm: Tensor | None = None
    embedding_gate: EmbeddingGate | None = None
    residual_gain: float | None = None  # on the whole residual, at the layer's end
    attention_skip_norm: Tensor | None = None  # on the residual, as it passes attention
    mlp_skip_norm: Tensor | None = None


class StandardWeights:
    """Reads the names that most of transformers' decoders share. A family overrides the rest.

    Each call reads from the checkpoint, in float32, under whatever prefix it gives its decoder.
    `index` is a layer's. The multipliers that the config states are not applied yet.
    """

    # Gate, up and down. With two names, the first has gate and up in one tensor.
    mlp_linears: tuple[str, ...] = "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"
    # A router, which lies beside its experts. transformers may save it under another name.
    routers: tuple[str, ...] = ("mlp.gate",)
    shared_linears: tuple[str, ...] = tuple(
        f"mlp.shared_expert.{name}_proj" for name in ("gate", "up", "down")
    )
    shared_gate: str | None = "mlp.shared_expert_gate"
    input_norm = "input_layernorm"
    mlp_norm = "post_attention_layernorm"
    last_norm = "norm"
    head_norms = "q_norm", "k_norm"
    output_linear = "o_proj"  # of attention
    recurrent_module = "linear_attn"
    zero_centered_norms = False  # if True, an RMSNorm multiplies by 1 + its stored weight

    def __init__(self, checkpoint: Checkpoint, config: TextConfig) -> None:
        self.checkpoint = checkpoint
        self.config = config
        self.prefix = checkpoint.prefix(f"layers.0.{self._first_tensor()}.weight")

    def _first_tensor(self) -> str:
        """One that the first layer has, whose name shows the decoder's prefix."""
        return self.input_norm if 0 in self.config.experts else self.mlp_linears[-1]

    def layer_name(self, index: int) -> str:
        return f"{self.prefix}layers.{index}"

    def mixer_name(self, index: int) -> str:
        own = self.recurrent_module if index in self.config.recurrent_layers else "self_attn"
        return f"{self.layer_name(index)}.{own}"

    def heads(self, index: int) -> Heads:
        layer = self.config.layers[index]
        assert not isinstance(layer, RecurrentLayer)
        return layer.heads

    def norm(self, name: str, size: int | None = None) -> Tensor:
        """What an RMSNorm multiplies by. Its size is `hidden_size` unless given."""
        weight = self.checkpoint.tensor(f"{name}.weight", size or self.config.hidden_size)
        return 1 + weight if self.zero_centered_norms else weight

    def opening_norm(self, index: int) -> Affine:
        return Affine(self.norm(f"{self.layer_name(index)}.{self.input_norm}"))

    def embeddings(self) -> LazyMatrix:
        shape = self.config.vocab_size, self.config.hidden_size
        name = f"{self.prefix}embed_tokens.weight"
        if self.checkpoint.tied and name not in self.checkpoint.names():
            name = self._head_name()
        return self.checkpoint.matrix(name, *shape, or_more=True)

    def layer_embeddings(self) -> LazyMatrix | None:
        """Any per-layer embeddings, as [token, layer * width]."""
        return None

    def projections(self, index: int, widths: dict[str, int]) -> list[Affine]:
        """Read those of "q", "k" and "v" that `widths` names, with these numbers of outputs."""
        name, inputs = self.mixer_name(index), self.config.hidden_size
        return [
            self.checkpoint.affine(f"{name}.{kind}_proj", width, inputs)
            for kind, width in widths.items()
        ]

    def attention_input(self, index: int) -> AttentionInput:
        name, layer = self.mixer_name(index), self.config.layers[index]
        heads, has_kv = self.heads(index), self.config.kv_source(index) == index
        widths = {"q": heads.queries * heads.size}
        kinds = "k" if isinstance(layer, AttentionLayer) and layer.keys_as_values else "kv"
        widths |= dict.fromkeys(kinds if has_kv else "", heads.kv * heads.size)
        query, *others = self.projections(index, widths)
        key, value = (others[0], others[-1]) if others else (None, None)
        source = AttentionInput(self.opening_norm(index), query, key, value)
        if isinstance(layer, AttentionLayer) and layer.sinks:
            source = replace(source, sinks=self.checkpoint.tensor(f"{name}.sinks", heads.queries))
        if isinstance(layer, AttentionLayer) and layer.key_bias and key and key.bias is None:
            raise ModelError(f"the checkpoint has no tensor named {name}.k_proj.bias")
        if isinstance(layer, AttentionLayer) and not layer.qk_norm:
            return source
        query_norm, key_norm = self.head_norms
        return replace(
            source,
            query_norm=self.norm(f"{name}.{query_norm}", heads.size),
            key_norm=self.norm(f"{name}.{key_norm}", heads.size) if has_kv else None,
        )

    def recurrent_input(self, index: int) -> RecurrentInput:
        raise NotImplementedError("recurrent layers have no standard names")

    def mixer_output(self, index: int) -> Affine:
        """The linear layer that follows attention or a recurrence."""
        linear = "out_proj" if index in self.config.recurrent_layers else self.output_linear
        shape = self.config.hidden_size, self.config.layers[index].result_width
        return self.checkpoint.affine(f"{self.mixer_name(index)}.{linear}", *shape)

    def mlp(self, index: int) -> Mlp:
        """The MLP that every row goes through: in a layer with experts, the shared one."""
        name, read = self.layer_name(index), self.checkpoint.tensor
        inner, width = self.config.layers[index].mlp_size, self.config.hidden_size
        linears = self.shared_linears if index in self.config.experts else self.mlp_linears
        *first, last = (f"{name}.{each}.weight" for each in linears)
        if len(first) == 1:
            gate, up = read(first[0], 2 * inner, width).chunk(2)
        else:
            gate, up = (read(each, inner, width) for each in first)
        down = read(last, width, inner)
        return Mlp(Affine(self.norm(f"{name}.{self.mlp_norm}")), Affine(gate), up, down)

    def routed_mlp(self, index: int) -> RoutedMlp:
        name, hidden = self.layer_name(index), self.config.hidden_size
        experts, stored = self.config.experts[index], self.checkpoint.names()
        router = max(self.routers, key=lambda each: f"{name}.{each}.weight" in stored)
        routed = RoutedMlp(
            self.norm(f"{name}.{self.mlp_norm}"),
            self.checkpoint.affine(f"{name}.{router}", experts.count, hidden),
            self.experts(f"{name}.{router.partition('.')[0]}", experts),
            expert_gains=experts.scale,
            shared=self.mlp(index) if self.config.layers[index].mlp_size else None,
        )
        if not (routed.shared and self.shared_gate):
            return routed
        gate = self.checkpoint.tensor(f"{name}.{self.shared_gate}.weight", 1, hidden)
        return replace(routed, shared_gate=gate[0])

    def experts(self, module: str, experts: Experts) -> LazyExperts:
        return gated_experts(self.checkpoint, module, experts, self.config.hidden_size)

    def extras(self, index: int) -> Extras:
        return Extras()

    def head(self) -> tuple[Affine, LazyMatrix]:
        """The last norm, and the matrix that gives the logits."""
        shape = self.config.vocab_size, self.config.hidden_size
        return self.final_norm(), self.checkpoint.matrix(self._head_name(), *shape)

    def final_norm(self) -> Affine:
        return Affine(self.norm(f"{self.prefix}{self.last_norm}"))

    def classifier(self, fields: Mapping[str, Any]) -> Classifier:
        """What its ForSequenceClassification class adds. `fields` is the model's config."""
        return Classifier(Pooling.LAST_TOKEN, [self.score("score")])

    def score(self, name: str) -> HeadLayer:
        """The linear layer that gives a reranker's score."""
        if (labels := len(self.checkpoint.tensor(f"{name}.weight"))) != 1:
            raise ModelError(f"this classifier has {labels} labels, and a reranker must have 1")
        return dense(self.checkpoint.affine(name, 1, self.config.hidden_size))

    def _head_name(self) -> str:
        """If the head and the embeddings are tied, the name of either stands for both."""
        heads = [name for name in self.checkpoint.names() if name.endswith("lm_head.weight")]
        if not heads and not self.checkpoint.tied:
            raise ModelError(
                "the checkpoint has no lm_head.weight, and config.json does not tie it to the "
                "embeddings; use a checkpoint that was saved with its head, or set "
                "tie_word_embeddings to true if the model was trained so"
            )
        return heads[0] if heads else f"{self.prefix}embed_tokens.weight"
