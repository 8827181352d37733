"""Fine-tune a diffusers UNet on a folder of images, in a plain accelerate loop.

    torchrun --nproc-per-node 2 examples/diffusion.py google/ddpm-cat-256 photos/ --flat --output tuned

The model is any unconditional DDPM pipeline. Only the lines that build the UNet differ from a script without tracefit.
"""

import argparse
from pathlib import Path

import numpy
import thunder
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from accelerate.utils import DataLoaderConfiguration, set_seed
from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel
from PIL import Image, ImageOps

import tracefit
from tracefit import FSDP, Fit, Materialize


def pixels(path: Path, size: int) -> torch.Tensor:
    image = ImageOps.fit(ImageOps.exif_transpose(Image.open(path)).convert("RGB"), (size, size))
    return torch.from_numpy(numpy.array(image)).permute(2, 0, 1) / 127.5 - 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a pipeline's folder, or its name on the Hub")
    parser.add_argument("images", type=Path, help="a folder of images")
    parser.add_argument("--flat", action="store_true", help="the pipeline has no unet/ and scheduler/ subfolders")
    parser.add_argument("--output", type=Path, default=Path("tuned"))
    parser.add_argument("--budget", help="such as 20GiB; on a GPU, the default is all of it")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--resume", action="store_true", help="go on from the last epoch in --output")
    args = parser.parse_args()
    files = sorted(x for x in args.images.rglob("[!.]*") if x.suffix.lower() in Image.registered_extensions())
    if not files:
        parser.error(f"{args.images} has no images.")

    by_epoch = DataLoaderConfiguration(use_seedable_sampler=True, data_seed=0)  # A resumed run shuffles alike.
    accelerator = Accelerator(cpu=not torch.cuda.is_available(), dataloader_config=by_epoch)
    set_seed(0, device_specific=True)
    own, schedulers = (None, None) if args.flat else ("unet", "scheduler")
    scheduler = DDPMScheduler.from_pretrained(args.model, subfolder=schedulers)
    with tracefit.meta_init():
        unet = UNet2DModel.from_config(UNet2DModel.load_config(args.model, subfolder=own))
    unet = thunder.jit(unet, transforms=[FSDP(), Materialize(args.model, subfolder=own), Fit(args.budget)])

    def collate(paths: list[Path]) -> torch.Tensor:
        return torch.stack([pixels(each, unet.config.sample_size) for each in paths])

    loader = torch.utils.data.DataLoader(files, args.batch, shuffle=True, collate_fn=collate)
    unet, optimizer, loader = accelerator.prepare(unet, torch.optim.AdamW(unet.parameters(), 1e-5), loader)
    done = [int(each.name.removeprefix("epoch-")) for each in args.output.glob("epoch-*")] if args.resume else []
    if done:
        accelerator.load_state(args.output / f"epoch-{max(done)}")

    for epoch in range(max(done, default=0) + 1, args.epochs + 1):
        loader.set_epoch(epoch)
        for images in loader:
            noise = torch.randn_like(images)
            times = torch.randint(scheduler.config.num_train_timesteps, (len(images),), device=images.device)
            loss = F.mse_loss(unet(scheduler.add_noise(images, noise, times), times).sample, noise)
            accelerator.backward(loss)
            accelerator.clip_grad_norm_(unet.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        accelerator.print(f"epoch {epoch}: loss {loss.item():.4f}")
        accelerator.save_state(args.output / f"epoch-{epoch}")

    DDPMPipeline(accelerator.unwrap_model(unet), scheduler).save_pretrained(args.output)  # On every rank.
    accelerator.end_training()


if __name__ == "__main__":
    main()
