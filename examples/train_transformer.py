"""Train a small transformer to reverse strings of digits, in mixed precision.

This is ordinary CUDA code. With no GPU: gputwin run examples/train_transformer.py
"""

import argparse

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

LENGTH, WIDTH, BATCH = 8, 64, 64


class Reverser(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.digits, self.places = nn.Embedding(10, WIDTH), nn.Embedding(LENGTH, WIDTH)
        layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0.05, batch_first=True)
        self.body, self.head = nn.TransformerEncoder(layer, 2), nn.Linear(WIDTH, 10)

    def forward(self, digits: torch.Tensor) -> torch.Tensor:
        places = self.places(torch.arange(LENGTH, device=digits.device))
        return self.head(self.body(self.digits(digits) + places))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=120)
    steps = parser.parse_args().steps

    torch.manual_seed(0)
    strings = torch.randint(10, (steps * BATCH, LENGTH))
    loader = DataLoader(TensorDataset(strings, strings.flip(1)), BATCH, pin_memory=True)
    model = Reverser().cuda()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, fused=True)
    scaler = torch.amp.GradScaler()

    print(f"training on {torch.cuda.get_device_name()}")
    for step, batch in enumerate(loader, 1):
        digits, reverse = (tensor.cuda(non_blocking=True) for tensor in batch)
        with torch.autocast("cuda", torch.float16):
            loss = nn.functional.cross_entropy(model(digits).flatten(0, 1), reverse.flatten())
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        if step == 1 or step % 20 == 0:
            print(f"step {step:3}  loss {loss.item():.3f}")

    question = [3, 1, 4, 1, 5, 9, 2, 6]
    with torch.inference_mode():
        answer = model.eval()(torch.tensor([question], device="cuda")).argmax(-1)
    print(f"{question} reversed is {answer[0].tolist()}")


if __name__ == "__main__":
    main()
