"""Fine-tune SmolVLM on questions about any number of images.

python examples/finetune_vlm.py chats.jsonl

Each line of the file is a conversation, such as
{"images": ["a.jpg", "b.jpg"], "question": "What has changed?", "answer": "The door is open."}
"""

import argparse

import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

import patchline

IGNORED = -100  # the label that transformers' losses skip
TOKEN_SIDE = 64  # SmolVLM-256M and -500M make one token of each such square of pixels.


def conversation(row: dict[str, str], image_count: int) -> list[dict[str, object]]:
    question = [*[{"type": "image"}] * image_count, {"type": "text", "text": row["question"]}]
    answer = [{"type": "text", "text": row["answer"]}]
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def inputs_of(batch: patchline.Batch, chat: AutoProcessor) -> dict[str, torch.Tensor]:
    """The model's inputs, with labels for the answers alone."""
    conversations = list(map(conversation, batch.metadata, batch.image_counts))
    texts = chat.apply_chat_template(conversations)
    prompts = chat.apply_chat_template([turns[:1] for turns in conversations], add_generation_prompt=True)
    inputs = batch.to_hf(text=texts)
    # An answer is the end of its text, so it is found from there, whatever its images' tokens expand to.
    lengths = zip(chat.tokenizer(texts).input_ids, chat.tokenizer(prompts).input_ids, strict=True)
    answer_lengths = inputs["input_ids"].new_tensor([[len(text) - len(prompt)] for text, prompt in lengths])
    to_the_end = inputs["attention_mask"].flip(1).cumsum(1).flip(1)
    is_answer = inputs["attention_mask"].bool() & (to_the_end <= answer_lengths)
    return {**inputs, "labels": torch.where(is_answer, inputs["input_ids"], IGNORED)}


def main(arguments: list[str] | None = None) -> torch.nn.Module:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("chats")
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--longest-edge", type=int, default=1024, help="of an image, before it is cut into tiles")
    parser.add_argument("--tile", type=int, default=512, help="a tile's side: a multiple of 64. Smaller is faster")
    parser.add_argument("--layers", type=int, default=8, help="how many of the language model's last layers learn")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    options = parser.parse_args(arguments)

    sizes = {"size": {"longest_edge": options.longest_edge}, "max_image_size": {"longest_edge": options.tile}}
    chat = AutoProcessor.from_pretrained(options.model, **sizes)
    chat.image_seq_len = (options.tile // TOKEN_SIDE) ** 2
    source = patchline.open_source(options.chats, image_column="images")
    loader = patchline.Loader(source, chat, batch_size=options.batch_size, shuffle=True)

    model = AutoModelForImageTextToText.from_pretrained(options.model, dtype=torch.float32)
    model.to(loader.device).requires_grad_(False).train()
    trained = model.get_decoder().layers[-options.layers :].requires_grad_()
    optimizer = torch.optim.AdamW(trained.parameters(), options.learning_rate)

    for epoch in range(options.epochs):
        for batch in loader:
            loss = model(**inputs_of(batch, chat)).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        print(f"epoch {epoch}: loss {loss.item():.3f}")
    return model


if __name__ == "__main__":
    main()
