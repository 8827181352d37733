"""A tiny instance of any architecture in transformers, and a batch for it, from its default config alone."""

import inspect
import re

import torch
import transformers as hf
from transformers.models.auto import modeling_auto

KINDS = {
    "causal": (hf.AutoModelForCausalLM, modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    "seq2seq": (hf.AutoModelForSeq2SeqLM, modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES),
    "image-text": (hf.AutoModelForImageTextToText, modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES),
}
VOCABULARY, FIRST_SPECIAL, WIDTH, MOST_PARAMETERS = 256, 200, 64, 30e6
DEPTH = r"(num_|n_)?(\w+_)?(hidden|encoder|decoder)_layers|n_layers?|num_(layers|blocks)|depth"
# By the pattern of a setting's name. A setting that is already smaller stays.
SIZES = {
    r"(\w+_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"(out_|text_|vision_|projection_|projector_)?hidden_(size|dim)|d_model|n_embd": WIDTH,
    r"(word_)?emb(ed|edding)?_(proj_)?(dim|size)|projection_dim|lru_width|output_dim": WIDTH,
    r"(\w+_)?(intermediate_(size|dim)|ffn_dim|ffn_hidden_size)(_mlp)?|d_ff|d_inner|n_inner|dff|mlp_dim": 96,
    r"(\w+_)?attention_heads|n_heads?|num_heads|linear_num_\w+_heads|index_n_heads": 4,
    r"(\w+_)?(key_value|kv)_heads": 4,
    r"(attention_|global_|swa_|v_|swa_v_|index_|linear_key_|linear_value_)?head_dim|d_kv|kv_channels": 16,
    r"qk_(nope|rope)_head_dim|rotary_dim": 8,
    r"(q|kv|o)_lora_rank|(mamba_|ssm_)?(d_state|state_size)|hidden_size_per_layer_input": 16,
    r"(moe_)?num_(local_)?experts|n_routed_experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_(top)?_?k|top_k_experts": 2,
    r"n_groups?|topk_group|first_k_dense_replace|num_dense_layers|mamba_n_groups": 1,
    r"mamba_(n|num)_heads": 8,
    r"mamba_(d_head|head_dim)": 16,
    r"mamba_d_ssm": 128,
    r"(mamba_)?chunk_size": 8,
    r"mm_tokens_per_image|num_query_tokens|image_seq_length": 4,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
}
# Those that some default configs leave unset, though the model needs them.
REQUIRED = {
    r"head_dim": 16,
    r"image_token_(id|index)": VOCABULARY - 1,
    r"num_key_value_heads": 4,
    r"num_experts_per_tok|moe_topk": 2,
    r"n_routed_experts|num_experts": 4,
    r"n_group|topk_group|n_shared_experts": 1,
}


def _shrunk(config, depth, specials):
    """The settings that differ from those of `config`, which also tell a nested config's type."""
    settings = {key: value for key, value in config.to_dict().items() if value is not None}
    layers = next((value for key, value in settings.items() if re.fullmatch(DEPTH, key)), None)
    changes = {}
    for key in config.to_dict().keys() - settings.keys():
        if size := next((size for names, size in REQUIRED.items() if re.fullmatch(names, key)), None):
            changes[key] = size
    for key, value in settings.items():
        if isinstance(inner := vars(config).get(key), hf.PreTrainedConfig):
            changes[key] = value | _shrunk(inner, depth, specials)
        elif type(value) is int and re.fullmatch(r"\w+_token_(id|index)", key):
            changes[key] = value if value < 3 else specials.setdefault(value, FIRST_SPECIAL + len(specials))
        elif key == "eos_token_id":
            changes[key] = 2
        elif type(value) is int and re.fullmatch(DEPTH, key):
            changes[key] = min(value, depth)
        elif type(value) is int:
            if (size := next((size for names, size in SIZES.items() if re.fullmatch(names, key)), value)) < value:
                changes[key] = size
        elif isinstance(value, list) and len(value) == layers and layers > depth:  # One of each kind of layer.
            kinds = [each for at, each in enumerate(value) if each not in value[:at]]
            changes[key] = [*kinds, *value[::-1]][:depth] if all(isinstance(x, str) for x in value) else value[:depth]
        elif key == "per_layer_config":
            changes[key] = {}
        elif key == "vision_feature_layer":
            changes[key] = -1 if type(value) is int else [-1] * len(value)
        elif key == "deepstack_visual_indexes" or key == "fullatt_block_indexes":
            changes[key] = [0]
        elif key == "rope_parameters" and "mrope_section" in value:
            changes[key] = value | {"mrope_section": [2, 3, 3]}
    if type(patch := settings.get("patch_size")) is type(settings.get("image_size")) in (int, list, tuple):
        changes["image_size"] = 4 * patch if type(patch) is int else [4 * each for each in patch]
    if "qk_rope_head_dim" in changes:
        changes.pop("head_dim", None)
        changes["v_head_dim"] = 16
    return changes


def _configs(name, kind):
    default = hf.AutoConfig.for_model(name)
    for depth in (2, 4):
        changes = _shrunk(default, depth, {})
        changes |= {"is_decoder": True} if kind == "causal" and hasattr(default, "is_decoder") else {}
        for key in ("pad_token_id", "decoder_start_token_id")[: 1 + (kind == "seq2seq")]:
            changes |= {key: 1} if getattr(default, key, None) is None else {}
        yield changes
        yield changes | {"use_cache": False}
        for sections in ([2, 3, 3], [1, 1, 2], [1, 1, 0]):  # The default is in the model's code, and for its real size.
            if "rope_parameters" in (text := changes.get("text_config", {})):
                rope = {"rope_parameters": text["rope_parameters"] | {"mrope_section": sections}}
                yield changes | {"text_config": text | rope}


def _batches(model, kind, seed):
    """The richest come first."""
    generator, config = torch.Generator().manual_seed(seed), model.config
    ids = torch.randint(3, FIRST_SPECIAL, (2, 12), generator=generator)
    takes, vision = inspect.signature(model.forward).parameters, getattr(config, "vision_config", None)
    if kind == "image-text" and vision is not None:
        token, patch = getattr(config, "image_token_id", None), getattr(vision, "patch_size", 1)
        images = []
        if "image_grid_thw" in takes and type(patch) is int:
            pixels = torch.randn(32, 3 * getattr(vision, "temporal_patch_size", 1) * patch**2, generator=generator)
            images.append({"pixel_values": pixels, "image_grid_thw": torch.tensor([[1, 4, 4]] * 2)})
        side = side[0] if isinstance(side := getattr(vision, "image_size", None), list | tuple) else side
        if type(side) is int and side <= 256:
            pixels = torch.randn(2, 3, side, side, generator=generator)
            sizes = [{"image_sizes": torch.tensor([[side, side]] * 2)}] * ("image_sizes" in takes)
            images += ({"pixel_values": x} | y for x in (pixels, pixels[:, None]) for y in (*sizes, {}))
        for image in images:
            for count in (0,) if token is None else (4, 16, 17, 15, 1, 36, 64):
                tokens = torch.cat([ids[:, :2], torch.full((2, count), token or 0), ids[:, 2:]], 1)
                types = {"mm_token_type_ids": (tokens == token).int()} if "mm_token_type_ids" in takes else {}
                yield {"input_ids": tokens, "labels": tokens} | image | types
    yield {"input_ids": ids, "labels": ids}
    yield {"input_ids": ids, "labels": ids, "token_type_ids": torch.zeros_like(ids)}


def trainable(kind, name):
    """A model and two batches on which eager has a finite loss and gradients. Otherwise it raises the last error."""
    failure, fallback = None, None
    for changes in _configs(name, kind):
        try:
            with torch.device("meta"):
                blank = KINDS[kind][0].from_config(hf.AutoConfig.for_model(name, **changes))
            if (count := sum(each.numel() for each in blank.parameters())) > MOST_PARAMETERS:
                raise ValueError(f"It still has {count:,} parameters.")
            torch.manual_seed(0)
            model = KINDS[kind][0].from_config(hf.AutoConfig.for_model(name, **changes)).float().train()
        except Exception as error:
            failure = error
            continue
        for batches in zip(_batches(model, kind, 0), _batches(model, kind, 1), strict=True):
            try:
                model(**batches[0]).loss.backward()
                if not all(each.grad is None or each.grad.isfinite().all() for each in model.parameters()):
                    raise ValueError("A gradient is not finite.")
            except Exception as error:
                failure = error
                continue
            finally:
                model.zero_grad()
            if kind != "image-text" or "pixel_values" in batches[0]:
                return model, batches
            fallback = fallback or (model, batches)
            break
    if fallback is None:
        raise failure
    return fallback
