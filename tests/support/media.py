"""Tiny models with a vision tower, pictures and clips for them, and what transformers sees."""

import base64
import functools
import io
import tempfile
from types import SimpleNamespace

import cv2
import numpy as np
import transformers
from PIL import Image
from safetensors.torch import save_file
from tokenizers import Tokenizer

from tests.support.checkpoints import EXPERTS, SHAPE, byte_tokenizer, favour, randomize

TOKEN_IDS = dict(
    vision_start_token_id=300, vision_end_token_id=301, image_token_id=302, video_token_id=303
)
MARKERS = ("<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>")
IMAGE, VIDEO = (f"{MARKERS[0]}{pad}{MARKERS[1]}" for pad in MARKERS[2:])
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{% if part.type == 'image' %}" + IMAGE
    + "{% elif part.type == 'video' %}" + VIDEO + "{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}\n{% endfor %}assistant:"
)  # fmt: skip
# Heads of 72, as in the published towers. A token covers 8 by 8 pixels.
TOWER = dict(
    depth=3,
    hidden_size=144,
    num_heads=2,
    intermediate_size=96,
    out_hidden_size=SHAPE["hidden_size"],
    patch_size=4,
    num_position_embeddings=36,
)
MOST_TOKENS = 256  # Of one picture or clip. A larger one is scaled down.
# A small base, so that neighbouring rows and columns turn far apart.
MROPE = dict(
    rope_type="default", rope_theta=1e3, mrope_section=[12, 10, 10], mrope_interleaved=True
)


def tokenizer_with(markers, template):
    """The tests' tokenizer, in which `markers` are the tokens from 300 on."""
    saved = byte_tokenizer().backend_tokenizer.to_str()
    for number, marker in enumerate(markers, 300):
        saved = saved.replace(f"<{number}>", marker)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(saved), eos_token="<eos>", chat_template=template
    )


def save_processor(folder, patch_size=TOWER["patch_size"], most_tokens=(MOST_TOKENS, MOST_TOKENS)):
    """The tests' tokenizer with Qwen's markers, and Qwen3-VL's processors."""
    area = (2 * patch_size) ** 2
    in_image, in_video = most_tokens
    options = dict(patch_size=patch_size, image_mean=[0.4, 0.5, 0.6], image_std=[0.3, 0.2, 0.25])
    images = dict(shortest_edge=4 * area, longest_edge=in_image * area)
    videos = dict(shortest_edge=4 * area, longest_edge=2 * in_video * area)
    transformers.Qwen3VLProcessor(
        transformers.Qwen2VLImageProcessor(size=images, **options),
        tokenizer_with(MARKERS, TEMPLATE),
        transformers.Qwen3VLVideoProcessor(size=videos, **options),
        chat_template=TEMPLATE,
    ).save_pretrained(folder)


@functools.cache
def write(checkpoints, kind="qwen3_vl", most_tokens=MOST_TOKENS, published=False, **tower):
    """`kind` is qwen3_vl or qwen3_vl_moe, whose experts Qwen `published` transposed."""
    folder = str(checkpoints.root / f"target-{len(checkpoints.models)}")
    text = SHAPE | dict(num_hidden_layers=3, rope_parameters=dict(MROPE))
    if "moe" in kind:
        text |= EXPERTS | dict(moe_intermediate_size=96)
    config = transformers.AutoConfig.for_model(
        kind,
        text_config=text,
        vision_config=TOWER | dict(deepstack_visual_indexes=[0, 1]) | tower,
        tie_word_embeddings=False,
        **TOKEN_IDS,
    )
    model = randomize(transformers.AutoModelForImageTextToText.from_config(config), seed=1)
    model.model.visual.patch_embed.proj.weight /= 8
    favour(model.lm_head.weight)
    model.save_pretrained(folder)
    if published:
        weights = model.state_dict().items()
        turned = {name: w.mT.contiguous() if ".experts." in name else w for name, w in weights}
        save_file(turned, f"{folder}/model.safetensors")
    save_processor(folder, config.vision_config.patch_size, (most_tokens, most_tokens))
    checkpoints.models[folder] = model
    return folder


def picture(height, width, seed=0):
    return Image.fromarray(
        np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)
    )


def clip(frames, height, width, seed=0):
    """Frames and their metadata, two to a second, as vLLM's loader returns them."""
    pixels = np.stack([picture(height, width, seed + frame) for frame in range(frames)])
    facts = dict(fps=2.0, total_num_frames=frames, duration=frames / 2)
    return pixels, facts | dict(frames_indices=list(range(frames)), do_sample_frames=False)


def png(image):
    data = io.BytesIO()
    image.save(data, "PNG")
    return data.getvalue()


def lossless_video(frames):
    with tempfile.NamedTemporaryFile(suffix=".avi") as file:
        writer = cv2.VideoWriter(
            file.name, cv2.VideoWriter.fourcc(*"FFV1"), 2, frames.shape[2:0:-1]
        )
        for frame in frames:
            writer.write(cv2.cvtColor(frame, cv2.COLOR_RGB2BGR))
        writer.release()
        return file.read()


def part(kind, data):
    """A part of a chat message. `kind` is a media type, such as image/png."""
    key = f"{kind.partition('/')[0]}_url"
    return {"type": key, key: {"url": f"data:{kind};base64,{base64.b64encode(data).decode()}"}}


class Scene:
    """A prompt with its media. It stands for the model in `reference`, with those media in view."""

    processor_of = staticmethod(functools.cache(transformers.AutoProcessor.from_pretrained))

    def __init__(self, checkpoints, folder, text, images=(), videos=()):
        self._target = checkpoints.models[folder]
        self.model = self._target.model.language_model
        self.lm_head = self._target.lm_head
        self.get_input_embeddings = self._target.get_input_embeddings
        media = {}
        if images:
            media["image"] = list(images)
        if videos:
            media["video"] = list(videos)
        self.request = {"prompt": text, "multi_modal_data": media}
        clips = {}
        if videos:
            facts = [{k: v for k, v in f.items() if k != "do_sample_frames"} for _, f in videos]
            clips = dict(
                videos=[v for v, _ in videos], video_metadata=facts, do_sample_frames=False
            )
        self._inputs = self.processor_of(folder)(
            text=[text], images=media.get("image"), return_tensors="pt", **clips
        )
        self.prompt = self._inputs["input_ids"][0].tolist()

    def _kinds(self, ids):
        """The token types that transformers takes: 0 for text, 1 for images and 2 for videos."""
        return (ids == TOKEN_IDS["image_token_id"]) + 2 * (ids == TOKEN_IDS["video_token_id"])

    def _given(self, *prefixes):
        return {name: value for name, value in self._inputs.items() if name.startswith(prefixes)}

    def positions(self, ids):
        grids = self._given("image_grid", "video_grid")
        return self._target.model.get_rope_index(ids, self._kinds(ids), **grids)[0]

    def position_arguments(self, ids):
        return dict(position_ids=self.positions(ids), mm_token_type_ids=self._kinds(ids))

    def __call__(self, ids, output_hidden_states=False):
        """A state is what the next layer reads, with any of the tower's features added."""
        media = self._given("pixel_values", "image_grid", "video_grid")
        states = []
        hooks = [
            layer.register_forward_pre_hook(lambda _, inputs: states.append(inputs[0]))
            for layer in self.model.layers
        ]
        last = self._target.model(ids, **self.position_arguments(ids), **media).last_hidden_state
        for hook in hooks:
            hook.remove()
        return SimpleNamespace(logits=self.lm_head(last), hidden_states=(*states, last))

    def drafts_among(self, drafts):
        """The drafts whose context, before its anchor, begins with this prompt."""
        return {
            context: draft
            for context, draft in drafts.items()
            if list(context[:-1][: len(self.prompt)]) == self.prompt
        }
