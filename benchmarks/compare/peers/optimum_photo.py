"""Run by OpenVINO's Python, which has none of kvrelay: optimum_photo.py FOLDER THREADS

Prints a line once ready. Then each line has a `setting`, a base64 `picture` and a `question`, and
is answered with the time from the picture's file to the first token. The picture is one tile.
Only the latest setting stays loaded.
"""

import base64
import io
import json
import sys
import time
from functools import lru_cache
from typing import Any

import torch
from optimum.intel import OVModelForVisualCausalLM  # type: ignore[import-not-found]
from PIL import Image
from transformers import AutoProcessor


@lru_cache(maxsize=1)
def load(folder: str, threads: str, setting: str) -> Any:
    properties = dict(each.split("=") for each in setting.split())
    # Otherwise it takes only one thread of two that share a physical core.
    properties |= {"INFERENCE_NUM_THREADS": threads, "ENABLE_HYPER_THREADING": "YES"}
    return OVModelForVisualCausalLM.from_pretrained(folder, ov_config=properties)


def first_token(model: Any, processor: Any, file: bytes, question: str) -> dict[str, float]:
    began = time.perf_counter()
    content = [{"type": "image"}, {"type": "text", "text": question}]
    chat = [{"role": "user", "content": content}]
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    inputs = processor(text=text, images=[Image.open(io.BytesIO(file))], return_tensors="pt")
    model.generate(**inputs, max_new_tokens=1, do_sample=False)
    return {"seconds": time.perf_counter() - began, "prompt_tokens": inputs["input_ids"].shape[1]}


def main() -> None:
    folder, threads = sys.argv[1:]
    # torch only joins the pieces, and its idle threads would spin on OpenVINO's cores.
    torch.set_num_threads(1)
    processor = AutoProcessor.from_pretrained(folder)
    images = processor.image_processor
    # By default it enlarges every picture to four tiles a side, even to shrink it to one again.
    images.do_image_splitting, images.size = False, images.max_image_size
    print("ready", flush=True)
    for line in sys.stdin:
        asked = json.loads(line)
        model, file = load(folder, threads, asked["setting"]), base64.b64decode(asked["picture"])
        print(json.dumps(first_token(model, processor, file, asked["question"])), flush=True)


if __name__ == "__main__":
    main()
