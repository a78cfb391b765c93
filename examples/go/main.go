// This program streams the continuation of a prompt from a tokenwire server. Ctrl-C cancels it.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"math"
	"os"
	"os/signal"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	tokenwirev1 "tokenwire-example/gen/tokenwire/v1"
)

var (
	address      = flag.String("address", "127.0.0.1:50051", "the server's host and port")
	timeout      = flag.Float64("timeout", 60, "seconds for the whole reply")
	maxNewTokens = flag.Uint("max-new-tokens", 64, "the most tokens to generate")
)

func main() {
	flag.Parse()
	if flag.NArg() != 1 || *maxNewTokens > math.MaxInt32 {
		fmt.Fprintln(os.Stderr, "usage: client [--address HOST:PORT] [--timeout SECONDS] [--max-new-tokens N] PROMPT")
		os.Exit(2)
	}
	if err := run(flag.Arg(0)); err != nil {
		fmt.Fprintln(os.Stderr, describe(err))
		os.Exit(1)
	}
}

func run(prompt string) error {
	// Debian 12's grpc-go is too old for grpc.NewClient and insecure.NewCredentials, which replace these.
	conn, err := grpc.Dial(*address, grpc.WithInsecure())
	if err != nil {
		return err
	}
	defer conn.Close()

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	ctx, cancel := context.WithTimeout(ctx, time.Duration(*timeout*float64(time.Second)))
	defer cancel()

	return streamReply(ctx, tokenwirev1.NewInferenceServiceClient(conn), &tokenwirev1.GenerateRequest{
		Input:    &tokenwirev1.GenerateRequest_Prompt{Prompt: prompt},
		Sampling: &tokenwirev1.SamplingParams{MaxNewTokens: proto.Int32(int32(*maxNewTokens))},
	})
}

func streamReply(ctx context.Context, client tokenwirev1.InferenceServiceClient, request *tokenwirev1.GenerateRequest) error {
	stream, err := client.GenerateStream(ctx, request)
	if err != nil {
		return err
	}
	for {
		part, err := stream.Recv()
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil {
			return err
		}
		fmt.Print(part.GetText())
		if summary := part.GetSummary(); summary != nil {
			fmt.Println()
			fmt.Fprintf(os.Stderr, "%s after %d tokens\n", summary.GetFinishReason(), summary.GetUsage().GetCompletionTokens())
		}
	}
}
