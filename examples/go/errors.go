package main

import (
	"fmt"
	"strings"

	"google.golang.org/genproto/googleapis/rpc/code"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/status"
)

// describe gives a failed call's status, then a line for each detail that the server attached.
func describe(err error) string {
	failure := status.Convert(err)
	lines := []string{fmt.Sprintf("%s: %s", code.Code(failure.Code()), failure.Message())}
	for _, detail := range failure.Details() {
		switch detail := detail.(type) {
		case *errdetails.BadRequest:
			for _, violation := range detail.GetFieldViolations() {
				lines = append(lines, "bad field: "+violation.GetField())
			}
		case *errdetails.RetryInfo:
			lines = append(lines, fmt.Sprintf("retry after: %.3f s", detail.GetRetryDelay().AsDuration().Seconds()))
		case *errdetails.RequestInfo:
			lines = append(lines, "request id: "+detail.GetRequestId())
		}
	}
	return strings.Join(lines, "\n")
}
