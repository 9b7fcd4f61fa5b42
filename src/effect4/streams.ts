import * as E from "effect"
import { Array as Arr, Cause, Effect, type Scope, Stream } from "effect"
import type { Pull } from "../effect/shapes.js"

export const streamOf = <A, E, R>(
  open: Effect.Effect<Pull<A, E>, E, R>
): Stream.Stream<A, E, Exclude<R, Scope.Scope>> =>
  Stream.unwrap(
    Effect.map(open, (pull) => {
      const next: E.Pull.Pull<Arr.NonEmptyReadonlyArray<A>, E> = Effect.flatMap(pull, (items) =>
        !items ? Cause.done() : Arr.isReadonlyArrayNonEmpty(items) ? Effect.succeed(items) : next
      )
      return Stream.fromPull(Effect.succeed(next)) as Stream.Stream<A, E>
    })
  )

export const pullOf = <A, E>(stream: Stream.Stream<A, E>): Effect.Effect<Pull<A, E>, never, Scope.Scope> =>
  Effect.map(Stream.toPull(stream), (pull) => E.Pull.catchDone(pull, () => Effect.undefined) as Pull<A, E>)
