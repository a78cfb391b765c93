// One model's reply and the card that shows it. What a model or a user wrote only ever becomes a text node.

const ENDINGS = { max_tokens: "cut by max tokens", context_full: "cut by a full context" };

export function fromTemplate(id) {
  return document.getElementById(id).content.firstElementChild.cloneNode(true);
}

export class Reply {
  #first = null; // the time and the token count of the first event that had a token
  #sent = performance.now();
  #figures = [];
  #notes = [];

  // `model` is an entry of the server's list.
  constructor(model) {
    this.model = model;
    this.card = fromTemplate("reply");
    this.#part("h2").textContent = model.name;
    this.answer = this.#part(".answer").appendChild(new Text());
    this.thought = this.#part(".thinking .text").appendChild(new Text());
    this.failed = false;
    if (model.fingerprint) this.#showVersion(model.fingerprint);
  }

  // The reply as the next message of a chat, or null if the user saw no answer.
  get message() {
    if (this.failed || !this.answer.data) return null;
    return { role: "assistant", content: this.answer.data, reasoning_content: this.thought.data };
  }

  add(event) {
    const [choice] = event.choices;
    const part = choice.delta ?? choice;
    this.answer.appendData(part.content ?? part.text ?? "");
    this.thought.appendData(part.reasoning_content ?? "");
    this.#part(".thinking").hidden = !this.thought.length;
    if (event.system_fingerprint) this.#showVersion(event.system_fingerprint);
    if (event.usage?.completion_tokens) this.#measure(event.usage.completion_tokens);
    if (choice.tokenwire) this.#note(choice.tokenwire);
    this.#showFigures();
  }

  end({ stopped = false, error = "" } = {}) {
    this.failed = Boolean(error);
    this.#part(".error").textContent = error;
    if (stopped) this.#notes.push("stopped");
    this.#showFigures();
    this.card.ariaBusy = "false";
  }

  #part(selector) {
    return this.card.querySelector(selector);
  }

  // The weights may change between the listing and the reply, and the listed version then no longer holds.
  #showVersion(fingerprint) {
    const { version } = fingerprint === this.model.fingerprint ? this.model : {};
    const element = this.#part(".version");
    element.textContent = (version ? `version ${version} · ` : "") + fingerprint.slice(0, 8);
    element.title = `The weights' fingerprint: ${fingerprint}`;
  }

  // As in the `tokenwire` command, the speed counts from the first token.
  #measure(tokens) {
    const time = performance.now();
    this.#first ??= { time, tokens };
    const speed = (1000 * (tokens - this.#first.tokens)) / (time - this.#first.time);
    this.#figures = [
      `${tokens} ${tokens === 1 ? "token" : "tokens"}`,
      speed > 0 && speed < Infinity && `${speed.toFixed(speed < 100 ? 1 : 0)} tokens/s`,
      `first after ${((this.#first.time - this.#sent) / 1000).toFixed(2)} s`,
    ];
  }

  #note({ finish_reason, overridden, truncated_prompt_tokens }) {
    this.#notes.push(
      ENDINGS[finish_reason],
      overridden.length && `the server fixes ${overridden.join(", ")}`,
      truncated_prompt_tokens && `${truncated_prompt_tokens} prompt tokens were dropped`,
    );
  }

  #showFigures() {
    const lines = [this.#figures, this.#notes].map((parts) => parts.filter(Boolean).join(" · "));
    this.#part(".figures").textContent = lines.join("\n").trim();
  }
}
