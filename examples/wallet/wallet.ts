// A service without Effect, which wallet.test.ts tests against its real database.
import { outcomeOf } from "effect-connection-pool"
import type { Kysely } from "kysely"

export interface Database {
  wallets: { owner: string; cents: number }
}

const ATTEMPTS = 3
const CHECK_VIOLATION = "23514"

/** Moves money. It tries again only when nothing was stored, so nobody pays twice. */
export const pay = async (
  db: Kysely<Database>,
  from: string,
  to: string,
  cents: number
): Promise<"paid" | "too poor"> => {
  for (let attempt = 1; ; attempt++) {
    try {
      await db.transaction().execute(async (transaction) => {
        const add = (owner: string, change: number) =>
          transaction
            .updateTable("wallets")
            .set((value) => ({ cents: value("cents", "+", change) }))
            .where("owner", "=", owner)
            .execute()
        await add(to, cents)
        await add(from, -cents)
      })
      return "paid"
    } catch (error) {
      if ((error as { code?: string }).code === CHECK_VIOLATION) return "too poor"
      if (attempt === ATTEMPTS || outcomeOf(error) === "unknown") throw error
    }
  }
}
