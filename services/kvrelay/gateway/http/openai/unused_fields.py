"""The fields of OpenAI, vLLM and llama.cpp that kvrelay does not act on, on both endpoints."""

from kvrelay.gateway.http.fields import SwitchedOff

# They cannot change an answer, whatever they hold.
HARMLESS = frozenset(
    {
        # Labels and bookkeeping.
        *("metadata", "model", "request_id", "safety_identifier", "session_id", "store", "user"),
        # Scheduling, caches and speed.
        *("backend_sampling", "guided_decoding_backend", "id_slot", "n_cache_reuse", "priority"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "service_tier"),
        *("speculative.n_max", "speculative.n_min", "speculative.p_min", "speculative.type"),
        # The pace of a stream, and figures about the server's work.
        *("return_progress", "sse_ping_interval", "stream_interval", "timings_per_token"),
        "verbose",
        # Settings of a feature that is itself refused unless it is off.
        *("adaptive_decay", "dynatemp_exponent", "mirostat_eta", "mirostat_tau", "xtc_threshold"),
        *("dry_allowed_length", "dry_base", "dry_penalty_last_n", "dry_sequence_breakers"),
        *("early_stopping", "length_penalty", "spaces_between_special_tokens", "truncation_side"),
        # Settings of what never happens here: a shift of the context, experts, a render route.
        *("n_discard", "n_keep", "routed_experts_prompt_start"),
        *("return_mm_kwargs", "return_token_offsets"),
    }
)

SWITCHED_OFF: SwitchedOff = {
    "echo": (False,),
    # vLLM
    "bad_words": ([],),
    "include_stop_str_in_output": (False,),
    "logits_processors": ([],),
    "return_prompt_text": (False,),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
    "skip_special_tokens": (True,),
    "thinking_token_budget": (-1,),
    "use_beam_search": (False,),
    "vllm_xargs": ({},),
    "watermarking": (False,),
    # llama.cpp
    "adaptive_target": (-1,),
    "dry_multiplier": (0,),
    "dynatemp_range": (0,),
    "grammar": ("",),
    "grammar_lazy": (False,),
    "grammar_triggers": ([],),
    "lora": ([],),
    "min_keep": (0, 1),
    "mirostat": (0,),
    "n_indent": (0,),
    "n_probs": (0,),
    "penalize_nl": (True,),
    "post_sampling_probs": (False,),
    "preserved_tokens": ([],),
    "reasoning_budget_tokens": (-1,),
    "reasoning_control": (False,),
    "response_fields": ([],),
    "return_tokens": (False,),
    "t_max_predict_ms": (-1, 0),
    "tfs_z": (1,),
    "top_n_sigma": (-1, 0),
    "typical_p": (1,),
    "xtc_probability": (0,),
}

LACKING = frozenset(
    {
        *("allowed_token_ids", "logprob_token_ids", "repetition_detection"),
        *("guided_grammar", "guided_whitespace_pattern", "structural_tag"),
        *("ec_transfer_params", "kv_transfer_params", "samplers", "truncate_prompt_tokens"),
    }
)
