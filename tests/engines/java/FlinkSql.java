import org.apache.flink.table.api.EnvironmentSettings;
import org.apache.flink.table.api.TableEnvironment;

/** Runs each argument as a statement of streaming SQL, to its end. */
public class FlinkSql {
  public static void main(String[] statements) throws Exception {
    var flink = TableEnvironment.create(EnvironmentSettings.inStreamingMode());
    flink.getConfig().set("parallelism.default", "1");
    for (var statement : statements) {
      flink.executeSql(statement).await();
    }
    System.exit(0);
  }
}
