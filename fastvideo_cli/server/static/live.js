// Play a causal video while it is being made, from the fragments that the server streams.

import { call } from "./api.js";

const TYPE = 'video/mp4; codecs="avc1.640033"'; // H.264 High. The stream's own header gives its level

export const canPlayLive = () => window.MediaSource?.isTypeSupported(TYPE) ?? false;

const once = (target, name) => new Promise((resolve) => target.addEventListener(name, resolve, { once: true }));

// Settles when the stream has ended. It fails if the stream breaks off, as after a rank's death.
export async function playLive(player, path, signal) {
  const source = new MediaSource();
  URL.revokeObjectURL(player.src);
  player.src = URL.createObjectURL(source);
  await once(source, "sourceopen");
  const buffer = source.addSourceBuffer(TYPE);
  const reader = (await call(path, { signal })).body.getReader();
  try {
    for (let part = await reader.read(); !part.done; part = await reader.read()) {
      buffer.appendBuffer(part.value);
      await once(buffer, "updateend");
    }
    source.endOfStream();
  } finally {
    reader.cancel().catch(() => {});
  }
}
