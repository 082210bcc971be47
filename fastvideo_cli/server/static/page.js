// The forms, and the polling that keeps the gallery current.

import { Unauthorised, hasKey, json, setKey } from "./api.js";
import { Card, isUnfinished } from "./card.js";

const PAGE = 24;
const LARGEST_PAGE = 100;
const BUSY_POLL_MS = 500;
const IDLE_POLL_MS = 3000;

const find = (selector) => document.querySelector(selector);
const order = find("#order");
const signIn = find("#sign-in");
const cards = new Map();
let shown = PAGE;
let model = null;
let timer = null;
let latestPoll = 0;

function setUpOrder() {
  const fields = order.elements;
  find("#model").textContent = model.id;
  for (const [name, value] of Object.entries(model.defaults)) {
    if (fields[name]) fields[name].placeholder = value ?? "";
  }
  for (const name of ["input_reference", "last_image"]) {
    fields[name].disabled = model[name] === "never";
    fields[name].required = model[name] === "required";
  }
  find("#no-image").hidden = !fields.input_reference.disabled;
  fields.last_image.parentElement.hidden = fields.last_image.disabled;
  fields.lora.append(...model.loras.map((name) => new Option(name, name)));
  fields.lora.parentElement.hidden = model.loras.length === 0;
}

async function listVideos() {
  const videos = [];
  let page = { has_more: true };
  while (page.has_more && videos.length < shown) {
    const after = page.last_id ? `&after=${page.last_id}` : "";
    page = await json(`v1/videos?limit=${Math.min(shown - videos.length, LARGEST_PAGE)}${after}`);
    videos.push(...page.data);
  }
  return { videos, hasMore: page.has_more };
}

// Cards stay where they are, so that playback and the keyboard's focus go on.
function showVideos({ videos, hasMore }) {
  const ids = new Set(videos.map((video) => video.id));
  for (const [id, card] of cards) {
    if (ids.has(id)) continue;
    if (card.element.contains(document.activeElement)) find("#videos-heading").focus();
    card.remove();
    cards.delete(id);
  }
  const gallery = find("#gallery");
  videos.forEach((video, place) => {
    const card = cards.get(video.id);
    if (!card) {
      cards.set(video.id, new Card(video, poll));
      gallery.insertBefore(cards.get(video.id).element, gallery.children[place] ?? null);
      return;
    }
    if (isUnfinished(card.video) && !isUnfinished(video)) {
      find("#announcement").textContent = `${video.status === "failed" ? "Failed" : "Finished"}: ${video.prompt}`;
    }
    card.update(video);
  });
  find("#empty").hidden = videos.length > 0;
  find("#more").hidden = !hasMore;
}

function askForKey(error) {
  find("main").hidden = true;
  signIn.hidden = false;
  signIn.querySelector(".error").textContent = hasKey() ? error.message : "";
  signIn.elements.key.select();
}

async function poll() {
  clearTimeout(timer);
  const thisPoll = ++latestPoll;
  let delay = IDLE_POLL_MS;
  try {
    const [health, list, models] = await Promise.all([json("health"), listVideos(), model || json("v1/models")]);
    if (thisPoll !== latestPoll) return;
    if (!model) {
      [model] = models.data;
      setUpOrder();
    }
    if (find("main").hidden) {
      signIn.hidden = true;
      find("main").hidden = false;
      order.elements.prompt.focus();
    }
    showVideos(list);
    find("#connection").textContent = health.ready ? "" : "The model is loading. Videos wait in the queue.";
    if (!health.ready || list.videos.some(isUnfinished)) delay = BUSY_POLL_MS;
  } catch (error) {
    if (thisPoll !== latestPoll) return;
    if (error instanceof Unauthorised) return askForKey(error);
    find("#connection").textContent = `${error.message} Trying again.`;
  }
  timer = setTimeout(poll, delay);
}

signIn.addEventListener("submit", (event) => {
  event.preventDefault();
  const key = signIn.elements.key.value.trim();
  if (!/^[!-~]+$/.test(key)) {
    signIn.querySelector(".error").textContent = "A key has only ASCII characters, and no spaces.";
    return;
  }
  setKey(key);
  poll();
});

order.addEventListener("submit", async (event) => {
  event.preventDefault();
  if (order.ariaBusy === "true") return;
  order.ariaBusy = "true";
  const body = new FormData();
  for (const [name, value] of new FormData(order)) {
    const isGiven = value instanceof File ? value.name !== "" : value.trim() !== "";
    if (isGiven) body.append(name, value);
  }
  const problem = order.querySelector(".error");
  try {
    const video = await json("v1/videos", { method: "POST", body });
    problem.textContent = "";
    find("#announcement").textContent = "The video is queued.";
    await poll();
    cards.get(video.id)?.element.scrollIntoView({ block: "nearest" }); // on a phone, it is below the form
  } catch (error) {
    problem.textContent = error.message;
  }
  order.ariaBusy = "false";
});

order.elements.prompt.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) order.requestSubmit();
});

find("#more").addEventListener("click", () => {
  shown += PAGE;
  poll();
});

poll();
