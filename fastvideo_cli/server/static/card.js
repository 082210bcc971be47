// One video in the gallery. Users' text goes in only through textContent.

import { call } from "./api.js";
import { canPlayLive, playLive } from "./live.js";

// What stands for a format that a browser's player does not take.
const PICTURES = { gif: "video", webp: "video", mov: "thumbnail" };

export const isUnfinished = (video) => video.status === "queued" || video.status === "in_progress";

function setText(element, text) {
  if (element.textContent !== text) element.textContent = text; // or a selection would be lost at each poll
}

export class Card {
  #previewStep = null;
  #content = null;
  #live = null; // the stream that the player has, or had whole
  #inView = false;
  #removal = new AbortController();

  constructor(video, onChange) {
    this.element = document.querySelector("#card").content.firstElementChild.cloneNode(true);
    this.path = `v1/videos/${video.id}`;
    this.onChange = onChange;
    this.image = this.#part("img");
    this.player = this.#part("video");

    this.#part(".prompt").id = `prompt-${video.id}`;
    for (const control of this.element.querySelectorAll("button, video, progress")) {
      control.setAttribute("aria-describedby", `prompt-${video.id}`);
    }
    this.#onClick(".download", () => this.#download());
    this.#onClick(".again", () => call(`${this.path}/again`, { method: "POST" }));
    this.#onClick(".delete", () => this.#delete());

    this.observer = new IntersectionObserver((entries) => {
      this.#inView = entries.at(-1).isIntersecting;
      this.#showMedia();
    });
    this.observer.observe(this.element);
    this.update(video);
  }

  update(video) {
    const statusChanged = video.status !== this.video?.status;
    this.video = video;
    this.element.dataset.status = video.status;
    const facts = [video.size.replace("x", " × "), `${video.seconds} s`, `${video.num_inference_steps} steps`];
    const state = { queued: "Queued", in_progress: `${video.progress}%`, failed: "Failed", completed: "" };
    setText(this.#part(".prompt"), video.prompt);
    setText(this.#part(".facts"), [...facts, `seed ${video.seed}`, ...video.lora].join(" · "));
    setText(this.#part(".notices"), video.notices.join("\n"));
    setText(this.#part(".state"), state[video.status]);
    setText(this.#part(".delete"), isUnfinished(video) ? "Cancel" : "Delete");
    if (video.error) setText(this.#part(".error"), video.error.message);
    this.#part("progress").value = video.progress;
    this.#part("progress").hidden = !isUnfinished(video);
    this.#part(".download").hidden = video.status !== "completed";
    if (statusChanged || video.status === "in_progress") this.#showMedia();
  }

  remove() {
    this.observer.disconnect();
    this.#removal.abort();
    URL.revokeObjectURL(this.image.src);
    URL.revokeObjectURL(this.player.src);
    this.#content?.then(URL.revokeObjectURL, () => {});
    this.element.remove();
  }

  #part(selector) {
    return this.element.querySelector(selector);
  }

  #onClick(selector, action) {
    this.#part(selector).addEventListener("click", async () => {
      try {
        await action();
        if (!this.video.error) setText(this.#part(".error"), "");
        this.onChange();
      } catch (error) {
        setText(this.#part(".error"), error.message);
      }
    });
  }

  async #showMedia() {
    if (!this.#inView) {
      this.player.pause();
    } else if (this.video.live && canPlayLive()) {
      this.#followLive();
    } else if (this.video.status === "in_progress") {
      await this.#showPreview().catch(() => {}); // the next poll tries again
    } else if (this.video.status === "completed") {
      await this.#play().catch((error) => setText(this.#part(".error"), error.message));
    }
  }

  async #showPreview() {
    const response = await call(`${this.path}/preview`);
    const step = response.headers.get("X-Step");
    const picture = await response.blob();
    if (step === null || step === this.#previewStep || !isUnfinished(this.video)) return;
    this.#previewStep = step;
    const earlier = this.image.src;
    this.image.src = URL.createObjectURL(picture);
    this.image.hidden = false;
    URL.revokeObjectURL(earlier);
  }

  #followLive() {
    if (this.#live) return;
    this.player.addEventListener("loadeddata", () => this.#showPlayer(), { once: true });
    this.#live = playLive(this.player, `${this.path}/content`, this.#removal.signal).catch(() => {
      this.#live = null; // the next poll tries again
    });
  }

  #contentUrl() {
    this.#content ??= call(`${this.path}/content`)
      .then((response) => response.blob())
      .then((blob) => URL.createObjectURL(blob))
      .catch((error) => {
        this.#content = null;
        throw error;
      });
    return this.#content;
  }

  async #play() {
    await this.#live; // which goes on playing, unless it broke off
    if (this.video.output_format in PICTURES) return this.#showPicture(PICTURES[this.video.output_format]);
    if (!this.#live) {
      const url = await this.#contentUrl();
      if (this.player.src !== url) this.player.src = url;
    }
    this.#showPlayer();
  }

  async #showPicture(variant) {
    if (this.image.alt === "The video") return;
    const response = await call(`${this.path}/content?variant=${variant}`);
    URL.revokeObjectURL(this.image.src);
    this.image.src = URL.createObjectURL(await response.blob());
    this.image.alt = "The video";
    this.image.hidden = false;
  }

  #showPlayer() {
    this.image.hidden = true;
    this.player.hidden = false;
    const mayMove = !matchMedia("(prefers-reduced-motion: reduce)").matches;
    if (mayMove && this.#inView) this.player.play().catch(() => {}); // a browser may refuse; the controls remain
  }

  async #download() {
    const link = document.createElement("a");
    link.href = await this.#contentUrl();
    link.download = `${this.video.id}.${this.video.output_format}`;
    link.click();
  }

  async #delete() {
    if (this.video.status === "completed" && !confirm("Delete this video from the server?")) return;
    await call(this.path, { method: "DELETE" });
  }
}
