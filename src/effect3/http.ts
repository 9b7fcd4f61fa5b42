import { HttpApiError, HttpApp, HttpBody, HttpServerRequest, HttpServerResponse } from "@effect/platform"
import { Effect, type Stream } from "effect"

export type App<E = never, R = never> = HttpApp.Default<E, R>
export type ServiceUnavailable = HttpApiError.ServiceUnavailable
export type Request = HttpServerRequest.HttpServerRequest
export type Response = HttpServerResponse.HttpServerResponse

export const Request = HttpServerRequest.HttpServerRequest
export const isResponse = HttpServerResponse.isServerResponse
export const { empty, text } = HttpServerResponse

export const withStream = (
  response: Response,
  body: HttpBody.Stream,
  stream: Stream.Stream<Uint8Array, unknown>
): Response => HttpServerResponse.setBody(response, HttpBody.stream(stream, body.contentType, body.contentLength))

export type WithRequest<R> = R

export const failUnavailable = (headers: Record<string, string>): Effect.Effect<never, ServiceUnavailable> =>
  Effect.zipRight(
    HttpApp.appendPreResponseHandler((_, response) =>
      Effect.succeed(response.status === 503 ? HttpServerResponse.setHeaders(response, headers) : response)
    ),
    Effect.failSync(() => new HttpApiError.ServiceUnavailable())
  )
