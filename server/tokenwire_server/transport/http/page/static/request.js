// Builds one model's request from the settings form and the conversation.

const byId = (id) => document.getElementById(id);

// A field that is left empty is not sent, so the server's default applies.
function sampling() {
  const fields = [...byId("sampling").querySelectorAll("input[type=number]")].filter((field) => field.value);
  return Object.fromEntries(fields.map((field) => [field.name, field.valueAsNumber]));
}

function userMessage({ text, picture }) {
  if (!picture) return { role: "user", content: text };
  const image = { type: "image_url", image_url: { url: picture } };
  return { role: "user", content: text ? [image, { type: "text", text }] : [image] };
}

// A model goes on from its own replies. Where it gave none, it goes on from the first model that did.
function history(id, turns) {
  return turns.flatMap((turn) => {
    const answered = turn.replies.filter((reply) => reply.message);
    const reply = answered.find((each) => each.model.id === id) ?? answered[0];
    return reply ? [userMessage(turn), reply.message] : [];
  });
}

// The path and the body that ask the model `id` for its reply to `asked`, after `turns`.
export function requestFor(id, turns, asked) {
  const shared = { model: id, stream: true, stream_options: { continuous_usage_stats: true }, ...sampling() };
  if (byId("raw").checked) return ["v1/completions", JSON.stringify({ ...shared, prompt: asked.text })];
  const [system, thinking] = [byId("system").value, byId("thinking").value];
  const body = {
    ...shared,
    messages: [...(system ? [{ role: "system", content: system }] : []), ...history(id, turns), userMessage(asked)],
    ...(thinking && { reasoning_effort: thinking }),
  };
  return ["v1/chat/completions", JSON.stringify(body)];
}
