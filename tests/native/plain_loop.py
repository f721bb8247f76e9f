"""Training as a user writes it, with torch.optim: the reference for whole runs."""

import torch


def plain_losses(
    make_model, data, loss, *, epochs, batch_size, seed=0, optimizer=None, clip=None, schedule=None
):
    torch.manual_seed(seed)
    model = make_model()
    optimizer = (optimizer or (lambda parameters: torch.optim.Adam(parameters, 1e-3)))(model.parameters())
    batches = list(zip(*(column.split(batch_size) for column in data), strict=True)) * epochs
    lr, losses = optimizer.param_groups[0]["lr"], []
    for step, batch in enumerate(batches):
        optimizer.param_groups[0]["lr"] = lr * (schedule(step, len(batches)) if schedule else 1)
        optimizer.zero_grad()
        value = loss(model, *(column.clone() for column in batch))
        value.backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        losses.append(value.item())
    return losses, model
