import { Effect, type Stream } from "effect"
import { HttpBody, HttpEffect, HttpServerRequest, HttpServerResponse } from "effect/http"
import * as HttpApiError from "effect/http-api/HttpApiError"

export type App<E = never, R = never> = Effect.Effect<Response, E, R | Request>
export type ServiceUnavailable = HttpApiError.ServiceUnavailable
export type Request = HttpServerRequest.HttpServerRequest
export type Response = HttpServerResponse.HttpServerResponse

export const Request = HttpServerRequest.HttpServerRequest
export const isResponse = HttpServerResponse.isHttpServerResponse
export const { empty, text } = HttpServerResponse

export const withStream = (
  response: Response,
  body: HttpBody.Stream,
  stream: Stream.Stream<Uint8Array, unknown>
): Response =>
  HttpServerResponse.setHeaders(
    HttpServerResponse.setBody(response, HttpBody.stream(stream, body.contentType, body.contentLength)),
    response.headers
  )

export type WithRequest<R> = R | Request

export const failUnavailable = (headers: Record<string, string>): Effect.Effect<never, ServiceUnavailable, Request> =>
  Effect.andThen(
    HttpEffect.appendPreResponseHandler((_, response) =>
      Effect.succeed(response.status === 503 ? HttpServerResponse.setHeaders(response, headers) : response)
    ),
    Effect.failSync(() => new HttpApiError.ServiceUnavailable())
  )
