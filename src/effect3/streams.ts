import { Chunk, Effect, Option, type Scope, Stream } from "effect"
import type { Pull } from "../effect/shapes.js"

export const streamOf = <A, E, R>(
  open: Effect.Effect<Pull<A, E>, E, R>
): Stream.Stream<A, E, Exclude<R, Scope.Scope>> => {
  const toChunk = Effect.matchEffect({
    onFailure: (error: E) => Effect.fail(Option.some(error)),
    onSuccess: (items?: ReadonlyArray<A>) =>
      items ? Effect.succeed(Chunk.unsafeFromArray(items)) : Effect.fail(Option.none())
  })
  return Stream.unwrapScoped(Effect.map(open, (pull) => Stream.repeatEffectChunkOption(toChunk(pull))))
}

export const pullOf = <A, E>(stream: Stream.Stream<A, E>): Effect.Effect<Pull<A, E>, never, Scope.Scope> =>
  Effect.map(Stream.toPull(stream), (pull) =>
    Effect.matchEffect(pull, {
      onFailure: (end) => (Option.isSome(end) ? Effect.fail(end.value) : Effect.succeed(undefined)),
      onSuccess: (chunk) => Effect.succeed(Chunk.toReadonlyArray(chunk))
    })
  )
