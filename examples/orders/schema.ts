import { SqlClient } from "@effect/sql"
import { Effect } from "effect"

/** Makes the example's own schema, and drops it when the scope closes. */
export const withSchema = Effect.gen(function* () {
  const sql = yield* SqlClient.SqlClient
  const own = "tenant = current_setting('app.tenant')"
  // FORCE, because the example connects as the owner of the tables. A superuser would still see every row.
  const isolated = (table: string) => `ALTER TABLE ${table} ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
    CREATE POLICY own ON ${table} USING (${own});`
  const tenant = "tenant text NOT NULL DEFAULT current_setting('app.tenant')"
  const create = sql.unsafe(`CREATE SCHEMA orders_example;
    SET LOCAL search_path = orders_example;
    CREATE TABLE stock (${tenant}, item text, count int NOT NULL, PRIMARY KEY (tenant, item));
    CREATE TABLE orders (${tenant}, id serial PRIMARY KEY, item text NOT NULL, shipped boolean NOT NULL DEFAULT false);
    CREATE TABLE jobs (${tenant}, order_id int PRIMARY KEY);
    ${isolated("stock")} ${isolated("orders")}`)
  yield* Effect.acquireRelease(sql.withTransaction(create), () => Effect.orDie(sql`DROP SCHEMA orders_example CASCADE`))
})
