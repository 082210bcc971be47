"""PSNR of 8-bit matrix products against exact ones, with dense attention, on the demo model.

python scripts/benchmarks/products.py
"""

from quality import DEMO_PROMPTS, psnr, run

from fastvideo_cli import VideoGenerator


def main() -> None:
    videos = [{"prompt": prompt, "seed": 100 + number} for number, prompt in enumerate(DEMO_PROMPTS)]
    frames = {}
    for precision in ("exact", "int8", "fp8"):
        generator = VideoGenerator.from_pretrained(config="demo", attention="dense", linear_precision=precision)
        frames[precision] = [run(generator, video)[0] for video in videos]
        if precision != "exact":
            worst = min(psnr([video], [exact]) for video, exact in zip(frames[precision], frames["exact"]))
            print(f"{precision}: {psnr(frames[precision], frames['exact']):.1f} dB, and {worst:.1f} dB at worst")


if __name__ == "__main__":
    main()
