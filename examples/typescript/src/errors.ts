import { type ServiceError, status } from "@grpc/grpc-js";

import type { Any } from "./gen/google/protobuf/any.js";
import { BadRequest, RequestInfo, RetryInfo } from "./gen/google/rpc/error_details.js";
import { Status } from "./gen/google/rpc/status.js";

export function isServiceError(error: unknown): error is ServiceError {
  return error instanceof Error && "code" in error && "metadata" in error;
}

/** A failed call's status, then a line for each detail that the server attached. */
export function describe(error: ServiceError): string {
  // grpc-js leaves this trailer undecoded.
  const [trailer] = error.metadata.get("grpc-status-details-bin");
  const details = Buffer.isBuffer(trailer) ? Status.decode(trailer).details : [];
  return [`${status[error.code]}: ${error.details}`, ...details.flatMap(describeDetail)].join("\n");
}

function describeDetail({ typeUrl, value }: Any): string[] {
  switch (typeUrl.split("/").at(-1)) {
    case "google.rpc.BadRequest":
      return BadRequest.decode(value).fieldViolations.map(({ field }) => `bad field: ${field}`);
    case "google.rpc.RetryInfo": {
      const { seconds = 0, nanos = 0 } = RetryInfo.decode(value).retryDelay ?? {};
      return [`retry after: ${(seconds + nanos / 1e9).toFixed(3)} s`];
    }
    case "google.rpc.RequestInfo":
      return [`request id: ${RequestInfo.decode(value).requestId}`];
    default:
      return [];
  }
}
