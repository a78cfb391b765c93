// Streams the continuation of a prompt from a tokenwire server. Ctrl-C cancels it.
import { parseArgs } from "node:util";

import { credentials } from "@grpc/grpc-js";

import { describe, isServiceError } from "./errors.js";
import {
  GenerateRequest,
  type GenerateStreamResponse,
  InferenceServiceClient,
  finishReasonToJSON,
} from "./gen/tokenwire/v1/inference.js";

async function streamReply(client: InferenceServiceClient, request: GenerateRequest, deadline: Date) {
  const call = client.generateStream(request, { deadline });
  process.once("SIGINT", () => call.cancel());

  for await (const { text, summary } of call as AsyncIterable<GenerateStreamResponse>) {
    process.stdout.write(text);
    if (summary) {
      process.stdout.write("\n");
      const reason = finishReasonToJSON(summary.finishReason);
      console.error(`${reason} after ${summary.usage?.completionTokens} tokens`);
    }
  }
}

function exitWithUsage(): never {
  console.error("usage: main.js [--address HOST:PORT] [--timeout SECONDS] [--max-new-tokens N] PROMPT");
  process.exit(2);
}

function readArguments() {
  try {
    return parseArgs({
      allowPositionals: true,
      options: {
        address: { type: "string", default: "127.0.0.1:50051" },
        timeout: { type: "string", default: "60" },
        "max-new-tokens": { type: "string", default: "64" },
      },
    });
  } catch {
    exitWithUsage();
  }
}

const { values: flags, positionals } = readArguments();
const seconds = Number(flags.timeout);
const maxNewTokens = Number(flags["max-new-tokens"]);
const isInt32 = (maxNewTokens | 0) === maxNewTokens;
if (positionals.length !== 1 || !Number.isFinite(seconds) || !isInt32) exitWithUsage();

const client = new InferenceServiceClient(flags.address, credentials.createInsecure());
const request = GenerateRequest.create({ prompt: positionals[0], sampling: { maxNewTokens } });
try {
  await streamReply(client, request, new Date(Date.now() + seconds * 1000));
} catch (error) {
  if (!isServiceError(error)) throw error;
  console.error(describe(error));
  process.exitCode = 1;
} finally {
  client.close();
}
