// The calls to the server. A failed one throws a CallError whose message is fit to show.

export class CallError extends Error {
  constructor(message, status = 0) {
    super(message);
    this.status = status;
  }
}

async function call(path, key, options = {}) {
  const headers = { "content-type": "application/json", ...(key && { authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new CallError("The server cannot be reached.");
  });
  if (response.ok) return response;
  if (response.status === 401) {
    const message = key ? "The server does not accept this API key." : "Enter this server's API key above.";
    throw new CallError(message, 401);
  }
  const body = await response.json().catch(() => null); // a proxy's error is not JSON
  throw new CallError(body?.error?.message ?? `The server answered with status ${response.status}.`, response.status);
}

export async function describeServer(key) {
  return (await call("page/models", key)).json();
}

// Yields the server-sent events of a completion. The server writes each as one line.
export async function* streamEvents(path, key, body, signal) {
  const cut = new CallError("The connection closed before the reply ended.");
  const response = await call(path, key, { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw cut;
    const lines = (unread + value).split("\n");
    unread = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new CallError(event.error.message);
      yield event;
    }
  }
}
