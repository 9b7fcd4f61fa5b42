// `withSettings` and `readOnly` each mark a region of a program. A stream in one may be read from outside it.
import { Effect, Predicate, type Stream } from "effect"
import { type Fiber, isStream, makeLocal, pullOf, streamOf, withFiber } from "#effect"
import type { Local } from "../../effect/shapes.js"

/** Runs an effect inside a region. */
type Enter = <A, E, R>(effect: Effect.Effect<A, E, R>) => Effect.Effect<A, E, R>
type Body = Stream.Stream<unknown, unknown>

/** Enters all the regions that the fiber is in. */
const enclosing: Local<Enter, Fiber> = makeLocal("effect-connection-pool/Regions")
/** Set inside an HTTP handler. Each stream that a region has returned leads to the same stream inside that region. */
const returned: Local<WeakMap<Body, Body>, Fiber> = makeLocal("effect-connection-pool/ReturnedStreams")

/** Only its pulls are inside, and so not what its reader does between them. */
const streamInside = (stream: Body, enter: Enter): Body => streamOf(Effect.map(enter(pullOf(stream)), enter))

const copy = <A>(value: A, fields: object): A =>
  Object.assign(Object.create(Object.getPrototypeOf(value) as object) as object, value, fields)

const field = (value: unknown, name: string): unknown => (Predicate.hasProperty(value, name) ? value[name] : undefined)

/** An `HttpServerResponse` is known by its shape, because a program without HTTP need not have its module. */
const mapResponse = <A>(value: A, f: (stream: Body) => Body): A => {
  const body = field(value, "body")
  const stream = Predicate.isTagged(body, "Stream") && field(body, "stream")
  return isStream(stream) ? copy(value, { body: copy(body, { stream: f(stream) }) }) : value
}

/** An `HttpApi` handler gives the stream itself, or that and some headers. */
const bareBody = (value: unknown): Body | undefined => [value, field(value, "body")].find(isStream)

/** Runs an effect or a stream in a region. If the effect gives a streamed HTTP response, its body stays there too. */
export const applyWrapper = (self: Effect.Effect<unknown> | Body, enterOwn: Enter): Effect.Effect<unknown> | Body => {
  const enter: Enter = (effect) =>
    enclosing.update(enterOwn(effect), (outer) => (outer ? (inner) => outer(enterOwn(inner)) : enterOwn))
  if (!Effect.isEffect(self)) return streamInside(self, enter)
  return withFiber((fiber) => {
    const streams = returned.get(fiber)
    return Effect.map(enter(self as Effect.Effect<unknown>), (value) => {
      // Nothing shows yet whether this is the handler's result, so it is only noted.
      const stream = streams && bareBody(value)
      if (stream) streams.set(stream, streamInside(streams.get(stream) ?? stream, enter))
      return mapResponse(value, (body) => streamInside(body, enter))
    })
  })
}

/** Keeps the body that an HTTP handler streams in the regions where it was made, wherever the server runs it. */
export const keepWrappersForBody = <A, E, R>(handler: Effect.Effect<A, E, R>): Effect.Effect<A, E, R> =>
  withFiber((fiber) => {
    const [enter, streams] = [enclosing.get(fiber), new WeakMap<Body, Body>()]
    const keep = (stream: Body): Body => (enter ? streamInside(stream, enter) : stream)
    return Effect.map(
      returned.update(handler, () => streams),
      (value) => {
        const stream = bareBody(value)
        if (!stream) return mapResponse(value, keep)
        const body = keep(streams.get(stream) ?? stream)
        return stream === value ? (body as A) : copy(value, { body })
      }
    )
  })
