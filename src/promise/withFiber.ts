import { Effect } from "effect"
import { captureRunner, type UnknownError, withFiber } from "#effect"
import { currentReadOptions, insideReadOnly } from "../cluster/readOnly.js"
import { type ConnectionPoolError, findConnectionPoolError } from "../pool/errors.js"
import { laneOf } from "../pool/withLane.js"
import { RequestSettings } from "../session/settings/requestSettings.js"
import { currentSettings } from "../session/settings/withSettings.js"
import type { ViewTerms } from "./view.js"

/** Runs `f` with the running fiber's terms, on top of a view's own. Settings and replicas are for PostgreSQL only. */
export const withTermsOfFiber = <A>(
  own: ViewTerms,
  syntax: "postgres" | "mysql",
  f: (terms: Partial<ViewTerms>) => PromiseLike<A>
): Effect.Effect<A, ConnectionPoolError | UnknownError> =>
  Effect.flatMap(captureRunner, ({ fork }) =>
    withFiber((fiber) => {
      const reading = currentReadOptions.get(fiber)
      const terms: Partial<ViewTerms> = {
        fork,
        lane: laneOf(fiber) || own.lane,
        ...(syntax === "postgres" && {
          settings: RequestSettings.merge(own.settings, currentSettings.get(fiber)),
          reading: reading ? insideReadOnly(own.reading, reading) : own.reading
        })
      }
      const work = Effect.tryPromise((signal) => f({ ...terms, signals: [...(own.signals ?? []), signal] }))
      return Effect.mapError(work, (error) => findConnectionPoolError(error) ?? error)
    })
  )
