"""Pointing game accuracy: how often a heat map's maximum is inside an object's box, on the demo dataset."""

import json

import numpy as np

import sppcls
from benchmarks.harness import BenchmarkContext
from sppcls.data.demo import ensure_demo

MODELS = {"zf": ["model=zf"], "pretrained": ["model=pretrained"]}


def run(context: BenchmarkContext) -> None:
    root = ensure_demo(context.scratch / "cache")
    coco = json.loads((root / "val.json").read_bytes())
    for name in context.only or MODELS:
        model, hits, areas = sppcls.load(context.run_training(*MODELS[name]) / "best.ckpt"), [], []
        for image in coco["images"]:
            heat_map = model.heat_map(root / image["file_name"])
            box_mask = np.zeros(heat_map.shape, bool)
            for x, y, width, height in (a["bbox"] for a in coco["annotations"] if a["image_id"] == image["id"]):
                box_mask[round(y) : round(y + height), round(x) : round(x + width)] = True
            hits.append(box_mask.flat[heat_map.argmax()])
            areas.append(box_mask.mean())
        print(f"  {name:<12} {np.mean(hits):.1%} of {len(hits)} images; chance level {np.mean(areas):.1%}", flush=True)
