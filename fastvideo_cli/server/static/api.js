// Calls to the server. Media is fetched like the rest, since a <video> cannot send a key.

const KEY = "fastvideo-api-key";

export class Unauthorised extends Error {}

export const hasKey = () => sessionStorage.getItem(KEY) !== null;
export const setKey = (key) => sessionStorage.setItem(KEY, key);

export async function call(path, options = {}) {
  const headers = hasKey() ? { Authorization: `Bearer ${sessionStorage.getItem(KEY)}` } : {};
  let response;
  try {
    response = await fetch(path, { ...options, headers });
  } catch {
    throw new Error("The server cannot be reached.");
  }
  if (response.status === 401) throw new Unauthorised("That is not the server's key.");
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The server answered with status ${response.status}.`);
}

// A seed may have more digits than a number holds here, so its own text is kept.
const keepSeeds = (name, value, context) => (name === "seed" ? (context?.source ?? value) : value);

export async function json(path, options) {
  const response = await call(path, options);
  return JSON.parse(await response.text(), keepSeeds);
}
