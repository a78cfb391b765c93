// Connects the page's controls: the key, the choice of models, the prompt and its picture, Send and Stop.

import { fromTemplate, Reply } from "./reply.js";
import { requestFor } from "./request.js";
import { describeServer, streamEvents } from "./server.js";

const NONE = "@none"; // the served model's id is empty
const RETRY_MS = 2000;
const FOLLOWING_PIXELS = 40;
const byId = (id) => document.getElementById(id);
const pickers = [...byId("models").querySelectorAll("select")];

let server = null; // what it last said of its models
let turns = [];
let picture = ""; // a data: URL
let running = null; // the AbortController of the turn that is being answered
let retry = 0;

// The key stays in its field and is stored nowhere, so it goes with the tab.
const key = () => byId("key").value.trim();

function showProblem(message) {
  byId("problem").textContent = message;
}

// Asks again before each turn, since adapters come and go. Returns whether the server can take a prompt.
async function refresh() {
  clearTimeout(retry);
  if (!byId("key-form").reportValidity()) return false;
  try {
    const described = await describeServer(key());
    if (!server) setRaw(!described.has_chat_template);
    server = described;
  } catch (error) {
    showProblem(error.message);
    if (error.status === 401) byId("key").focus();
    if (error.status === 503) retry = setTimeout(refresh, RETRY_MS); // it is still loading
    return false;
  }
  listModels();
  const generates = server.task === "generate";
  showProblem(generates ? "" : `This page needs a model that generates text. This one's task is to ${server.task}.`);
  return generates;
}

// A chosen adapter that was unloaded stays, and fails by name. Another model must not answer for it.
function modelOf(id) {
  return server.models.find((model) => model.id === id) ?? { id, name: id === NONE ? "none" : id };
}

function listModels() {
  pickers.forEach((picker, index) => {
    const chosen = picker.value;
    const ids = new Set([...(index ? [NONE] : []), ...server.models.map((model) => model.id), chosen]);
    picker.replaceChildren(...[...ids].map((id) => new Option(modelOf(id).name, id, false, id === chosen)));
  });
}

function setRaw(raw) {
  byId("raw").checked = raw;
  for (const id of ["system", "thinking"]) byId(id).disabled = raw;
}

function setPicture(url) {
  picture = url;
  byId("attached").hidden = !url;
  if (url) byId("attached").querySelector("img").src = url;
}

function attach(file) {
  const reader = new FileReader();
  reader.onload = () => setPicture(reader.result);
  reader.onerror = () => showProblem(`${file.name} cannot be read.`);
  if (server && file.size > server.max_request_bytes) showProblem(tooLarge(file.name));
  else if (!file.type.startsWith("image/")) showProblem(`${file.name} is not a picture.`);
  else reader.readAsDataURL(file);
}

function tooLarge(what) {
  return `${what} is too large: a request may have ${server.max_request_bytes / 2 ** 20} MiB.`;
}

function setRunning(controller) {
  running = controller;
  // A control that is disabled loses the keyboard's focus.
  if (document.activeElement === byId(running ? "send" : "stop")) byId("prompt").focus();
  byId("send").disabled = Boolean(running);
  byId("stop").disabled = !running;
}

// Makes a change, and scrolls to the end if the reader was there.
function following(change) {
  const root = document.documentElement;
  const wasAtEnd = root.scrollHeight - root.scrollTop - root.clientHeight < FOLLOWING_PIXELS;
  change();
  if (wasAtEnd) root.scrollTop = root.scrollHeight;
}

async function answer(reply, [path, body], signal) {
  try {
    // The server would close the connection during the upload, and a browser then hides its reason.
    if (new Blob([body]).size > server.max_request_bytes) throw new Error(tooLarge("This conversation"));
    for await (const event of streamEvents(path, key(), body, signal)) following(() => reply.add(event));
    reply.end();
  } catch (error) {
    following(() => reply.end(signal.aborted ? { stopped: true } : { error: error.message }));
  }
}

function showTurn({ text, picture, replies }) {
  const section = fromTemplate("turn");
  section.querySelector(".text").textContent = text;
  if (picture) Object.assign(section.querySelector("img"), { src: picture, hidden: false });
  section.querySelector(".columns").append(...replies.map((reply) => reply.card));
  byId("turns").append(section);
  document.documentElement.scrollTop = document.documentElement.scrollHeight;
}

async function takeTurn(signal) {
  if (!(await refresh()) || signal.aborted) return;
  if (picture && byId("raw").checked) return showProblem("A picture needs a chat. Turn off Raw prompt in Settings.");
  const ids = pickers.map((picker) => picker.value).filter((id) => id !== NONE);
  const replies = ids.map((id) => new Reply(modelOf(id)));
  const turn = { text: byId("prompt").value, picture, replies };
  const requests = ids.map((id) => requestFor(id, turns, turn));
  turns.push(turn);
  byId("prompt").value = byId("announcement").textContent = "";
  setPicture("");
  showTurn(turn);
  await Promise.all(replies.map((reply, index) => answer(reply, requests[index], signal)));
  byId("announcement").textContent = "The replies have ended.";
  if (replies.every((reply) => reply.failed) && !byId("prompt").value && !picture) {
    byId("prompt").value = turn.text; // to be sent again
    setPicture(turn.picture);
  }
}

byId("composer").addEventListener("submit", async (event) => {
  event.preventDefault();
  if (running || !(byId("prompt").value.trim() || picture)) return;
  if (!byId("sampling").checkValidity()) {
    byId("settings").open = true; // the browser cannot point at a hidden field
    byId("sampling").reportValidity();
    return;
  }
  setRunning(new AbortController());
  await takeTurn(running.signal).finally(() => setRunning(null));
});

byId("prompt").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("composer").requestSubmit();
});

byId("prompt").addEventListener("paste", (event) => {
  // A spreadsheet's cells come as both text and a picture.
  const { files, types } = event.clipboardData;
  if (files.length && !types.includes("text/plain")) attach(files[0]);
});

byId("key-form").addEventListener("submit", async (event) => {
  event.preventDefault();
  if (await refresh()) byId("prompt").focus();
});

byId("picture").addEventListener("change", ({ target }) => {
  if (target.files.length) attach(target.files[0]);
  target.value = ""; // or the same file could not be chosen again
});

byId("detach").addEventListener("click", () => {
  setPicture("");
  byId("prompt").focus();
});

byId("clear").addEventListener("click", () => {
  running?.abort();
  turns = [];
  byId("turns").replaceChildren();
  byId("prompt").focus();
});

byId("attach").addEventListener("click", () => byId("picture").click());
byId("raw").addEventListener("change", ({ target }) => setRaw(target.checked));
byId("stop").addEventListener("click", () => running?.abort());
document.addEventListener("keydown", (event) => event.key === "Escape" && !event.isComposing && running?.abort());

refresh();
