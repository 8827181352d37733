"""Small vision-language models, and batches with images of any grid."""

import torch
import transformers as hf

from tests.models import DECODER, VOCABULARY

IMAGE, PATCH = VOCABULARY - 1, 2
ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
VISION = {"depth": 2, "num_heads": 2, "patch_size": PATCH, "temporal_patch_size": 1}
WIDTHS = {"hidden_size": 16, "intermediate_size": 24, "out_hidden_size": 32}
QWENS = {
    "qwen2_vl": {"embed_dim": 16, "hidden_size": 32},
    "qwen2_5_vl": WIDTHS | {"window_size": 8, "fullatt_block_indexes": [1]},
    "qwen3_vl": WIDTHS | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]},
}


def _built(config):
    torch.manual_seed(0)
    return hf.AutoModelForImageTextToText.from_config(config).train()


def qwen(name):
    text = DECODER | ROPE | {"head_dim": 8} if name == "qwen3_vl" else DECODER | ROPE
    tokens = {"image_token_id": IMAGE, "video_token_id": IMAGE - 1, "vision_start_token_id": IMAGE - 2}
    return _built(hf.AutoConfig.for_model(name, text_config=text, vision_config=VISION | QWENS[name], **tokens))


def qwen_batch(grids, text, seed=0):
    """`grids` has a list of heights and widths for each row. Short rows are padded."""
    generator, rows = torch.Generator().manual_seed(seed), []
    for own in grids:
        words = torch.randint(3, IMAGE - 2, (text,), generator=generator)
        images = (torch.tensor([IMAGE - 2, *[IMAGE] * (height * width // 4), 3]) for height, width in own)
        rows.append(torch.cat([*images, words]))
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    grid = torch.tensor([[1, *each] for own in grids for each in own])
    return {
        "input_ids": ids,
        "attention_mask": (ids != 0).long(),
        "labels": ids.masked_fill(ids == 0, -100),
        "mm_token_type_ids": (ids == IMAGE).int(),
        "image_grid_thw": grid,
        "pixel_values": torch.randn(int(grid.prod(1).sum()), 3 * PATCH**2, generator=generator),
    }


def llava():
    vision = {"model_type": "clip_vision_model", "image_size": 8, "patch_size": 4, "num_attention_heads": 2}
    vision |= {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
    text = DECODER | {"model_type": "llama"}
    return _built(hf.LlavaConfig(vision_config=vision, text_config=text, image_token_index=IMAGE, image_seq_length=4))


def llava_batch(has_image, seed=0):
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(3, IMAGE, (2, 10), generator=generator)
    if not has_image:
        return {"input_ids": ids, "labels": ids}
    ids[:, 1:5] = IMAGE
    return {"input_ids": ids, "labels": ids, "pixel_values": torch.randn(2, 3, 8, 8, generator=generator)}
