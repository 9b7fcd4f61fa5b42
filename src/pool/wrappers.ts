// `withLane`, `withSettings` and `readOnly` are wrappers: each sets something for the effect inside it. An HTTP server reads a
// streamed body after the handler has returned, outside those wrappers, so they have to be applied to the stream too.
import { Effect, Predicate, type Stream } from "effect"
import { type Fiber, isStream, makeLocal, pullOf, streamOf, withFiber } from "#effect"
import type { Local } from "../effect/shapes.js"

type Wrapper = <A, E, R>(effect: Effect.Effect<A, E, R>) => Effect.Effect<A, E, R>
type Body = Stream.Stream<unknown, unknown>

/** All the wrappers that the fiber is inside, combined into one. */
const currentWrappers: Local<Wrapper, Fiber> = makeLocal("effect-connection-pool/Wrappers")
/** Set inside an HTTP handler. Maps each stream that a wrapped effect has returned to its wrapped version. */
const wrappedStreams: Local<WeakMap<Body, Body>, Fiber> = makeLocal("effect-connection-pool/WrappedStreams")

/** Wraps each pull. What the stream's reader does between pulls stays outside. */
const wrapStream = (stream: Body, wrap: Wrapper): Body => streamOf(Effect.map(wrap(pullOf(stream)), wrap))

const copy = <A>(value: A, fields: object): A =>
  Object.assign(Object.create(Object.getPrototypeOf(value) as object) as object, value, fields)

const field = (value: unknown, name: string): unknown => (Predicate.hasProperty(value, name) ? value[name] : undefined)

/** Recognises an `HttpServerResponse` by its shape, because its package need not be installed. */
const mapResponse = <A>(value: A, f: (stream: Body) => Body): A => {
  const body = field(value, "body")
  const stream = Predicate.isTagged(body, "Stream") && field(body, "stream")
  return isStream(stream) ? copy(value, { body: copy(body, { stream: f(stream) }) }) : value
}

/** An `HttpApi` handler returns no response object, but a stream or `{ body: stream, headers }`. */
const bareBody = (value: unknown): Body | undefined => [value, field(value, "body")].find(isStream)

/** Wraps an effect or a stream. If the effect returns a streamed HTTP response, its body is wrapped too. */
export const applyWrapper = (self: Effect.Effect<unknown> | Body, wrapOwn: Wrapper): Effect.Effect<unknown> | Body => {
  const wrap: Wrapper = (effect) =>
    currentWrappers.update(wrapOwn(effect), (outer) => (outer ? (inner) => outer(wrapOwn(inner)) : wrapOwn))
  if (!Effect.isEffect(self)) return wrapStream(self, wrap)
  return withFiber((fiber) => {
    const streams = wrappedStreams.get(fiber)
    return Effect.map(wrap(self as Effect.Effect<unknown>), (value) => {
      // A bare stream is wrapped only if it turns out to be the handler's result, so for now it is just recorded.
      const stream = streams && bareBody(value)
      if (stream) streams.set(stream, wrapStream(streams.get(stream) ?? stream, wrap))
      return mapResponse(value, (body) => wrapStream(body, wrap))
    })
  })
}

/** Makes the body that an HTTP handler streams run inside the wrappers in which it was made. */
export const keepWrappersForBody = <A, E, R>(handler: Effect.Effect<A, E, R>): Effect.Effect<A, E, R> =>
  withFiber((fiber) => {
    const [wrap, streams] = [currentWrappers.get(fiber), new WeakMap<Body, Body>()]
    const keep = (stream: Body): Body => (wrap ? wrapStream(stream, wrap) : stream)
    return Effect.map(
      wrappedStreams.update(handler, () => streams),
      (value) => {
        const stream = bareBody(value)
        if (!stream) return mapResponse(value, keep)
        const body = keep(streams.get(stream) ?? stream)
        return stream === value ? (body as A) : copy(value, { body })
      }
    )
  })
