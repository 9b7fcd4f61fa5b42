import { randomUUID } from "node:crypto"
import { SqlClient } from "@effect/sql"
import { expect, layer } from "@effect/vitest"
import { Config, Effect, Layer, Stream } from "effect"
import { outcomeOf } from "effect-connection-pool"
import { PgSql } from "effect-connection-pool/sql-pg"
import { Faults } from "effect-connection-pool/testing"
import { withSchema } from "./schema.js"
import { checkout, exportOrders, forTenant, shipNext } from "./service.js"

const faults = Faults.make()
const Database = PgSql.layerConfig({ url: Config.redacted("DATABASE_URL"), faults })

/** Runs a test in a sandbox, as a new shop that has two lamps. Its name is its own, so that tests never wait for each other's rows. */
const inShop = <A, E>(test: Effect.Effect<A, E, PgSql.Services>) =>
  Effect.flatMap(SqlClient.SqlClient, (sql) => sql`INSERT INTO stock (item, count) VALUES ('lamp', 2)`).pipe(
    Effect.andThen(test),
    forTenant(randomUUID()),
    PgSql.sandbox
  )

const orders = Effect.map(Stream.runCollect(exportOrders), (lines) => [...lines])

layer(Layer.provideMerge(Layer.scopedDiscard(withSchema), Database))("orders", (it) => {
  it.effect("sells no more than it has", () =>
    Effect.gen(function* () {
      const sales = yield* Effect.replicateEffect(Effect.isSuccess(checkout("lamp")), 5, { concurrency: "unbounded" })
      expect(sales.filter(Boolean)).toHaveLength(2)
    }).pipe(inShop)
  )

  it.effect("ships each order once, and shows it to no other shop", () =>
    Effect.gen(function* () {
      yield* checkout("lamp")
      expect([yield* shipNext, yield* shipNext]).toEqual([true, false])
      expect([yield* orders, yield* forTenant("another")(orders)]).toEqual([["lamp,true"], []])
    }).pipe(inShop)
  )

  for (const fault of ["conflict", "commit-reply-lost"] as const) {
    it.effect(`makes exactly one order after a ${fault}`, () =>
      Effect.gen(function* () {
        faults.next(fault)
        yield* checkout("lamp")
        expect(yield* orders).toEqual(["lamp,false"])
      }).pipe(inShop)
    )
  }

  it.effect("can be tried again after the database was down", () =>
    Effect.gen(function* () {
      faults.next("down")
      expect(outcomeOf(yield* Effect.flip(checkout("lamp")))).toBe("not-stored")
      expect(yield* orders).toEqual([])
    }).pipe(inShop)
  )
})
